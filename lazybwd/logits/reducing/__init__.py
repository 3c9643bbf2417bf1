"""Lazy logits in eager: their record, and the chunks that run it when the classes are reduced."""
