"""Adapters for the work that vLLM saves between starts."""
