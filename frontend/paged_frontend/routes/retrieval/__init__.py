"""The APIs of models that embed, rerank, score or classify."""
