"""Internal: facts about a graph, which passes and fusion decide by."""
