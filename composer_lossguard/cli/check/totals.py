"""What is counted over a dataset's samples, for the checks that judge the dataset as a whole."""

from dataclasses import dataclass


@dataclass
class Totals:
    """Counts over the samples that have been read."""

    tokens: int = 0
    """The tokens that are left after truncation."""
    longest_row: int = 0
    end_tokens: int = 0
    end_labels: int = 0
    """The end tokens that the model is trained to predict."""
    responses: int = 0
    cut_tokens: int = 0
    cut_responses: int = 0

    def add(self, other: "Totals") -> None:
        """Add the counts of other samples to these."""
        self.tokens += other.tokens
        self.longest_row = max(self.longest_row, other.longest_row)
        self.end_tokens += other.end_tokens
        self.end_labels += other.end_labels
        self.responses += other.responses
        self.cut_tokens += other.cut_tokens
        self.cut_responses += other.cut_responses

    @property
    def share_of_tokens_cut(self) -> float:
        return self.cut_tokens / max(1, self.tokens + self.cut_tokens)

    @property
    def share_of_responses_cut(self) -> float:
        return self.cut_responses / max(1, self.responses)
