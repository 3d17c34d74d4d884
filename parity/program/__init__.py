"""One call of a model as a typed program, in a vocabulary that both frameworks share."""
