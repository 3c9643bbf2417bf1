"""The one recorder of what is done to logits. It serves both a graph from Dynamo and lazy logits in eager."""
