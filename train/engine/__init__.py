"""A rank's model, its gradients, ZeRO and the update. docs/engine.md follows one step through them."""
