"""Other ways than lazybwd's to take a language model's loss without holding its logits."""
