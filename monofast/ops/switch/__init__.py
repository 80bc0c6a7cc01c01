"""The ops of the sign switch, which is monotone for any weights."""
