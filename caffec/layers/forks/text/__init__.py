"""The layers of the forks for text recognition: an older LSTM, and CTC."""
