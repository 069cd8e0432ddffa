"""Internal: the messages of a chat, kept within a model's context."""

from treadle import models

Message = dict[str, str]


class Conversation:
    """A system message, if there is one, and the latest exchanges of a question and its answer."""

    def __init__(self, model: models.LanguageModel, system: str | None, max_tokens: int) -> None:
        self._model, self._system = model, system
        self._exchanges: list[tuple[str, str]] = []
        context = model.session.context
        self._longest_prompt = context - min(max_tokens, context // 4)  # The rest is for the answer.
        # Forgetting anything makes the model read all the rest again, so it is done rarely and in bulk.
        self._longest_after_forgetting = context // 2

    def messages(self, question: str, forgetting: int = 0) -> list[Message]:
        """The prompt that asks `question`, without the first `forgetting` exchanges."""
        turns = [] if self._system is None else [("system", self._system)]
        for asked, answered in self._exchanges[forgetting:]:
            turns += [("user", asked), ("assistant", answered)]
        turns.append(("user", question))
        return [{"role": role, "content": self._model.tokenizer.escape(text)} for role, text in turns]

    def make_room(self, question: str) -> int:
        """Forgets the oldest exchanges if `question` and its answer need their room, and returns how many.

        A question that would not fit even alone raises, and nothing is forgotten for it.
        """
        session, alone = self._model.session, self.messages(question, len(self._exchanges))
        session.check_length(len(self._model.tokenizer.encode_chat(alone, session.context)))
        if self._length(question, 0) <= self._longest_prompt:
            return 0
        count = 0
        while count < len(self._exchanges) and self._length(question, count) > self._longest_after_forgetting:
            count += 1
        del self._exchanges[:count]
        return count

    def add(self, question: str, answer: str) -> None:
        self._exchanges.append((question, answer))

    def _length(self, question: str, forgetting: int) -> int:
        return len(self._model.tokenizer.encode_chat(self.messages(question, forgetting)))
