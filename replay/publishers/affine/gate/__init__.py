"""The gate, which judges each candidate GREEN or RED against the head.

Its rules changed three times, giving eras A to D:

    eras_a_b   a committed sample, for one epoch (A) or many (B), and the plain paired test
    era_c      a secret set for each round, and a weighted test (`era_c_maths`)
    era_d      a draw seeded by the chain, with private probabilities
    withheld   any era, when the grades are not public

`audit` gathers a decision's files into `Records` and picks one of the four.
"""
