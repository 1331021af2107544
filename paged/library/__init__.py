"""The parts of `LLM`: its checks of input, its way to the engine, and the records that it returns."""
