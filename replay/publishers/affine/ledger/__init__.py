"""The whole history: lineage, verdicts, the queue and pay.

`history` lays the indexes side by side, one `Epoch` for each number, and `audit` runs the checks of
the other modules over it. No decision is recomputed here: that is the gate's audit.
"""
