description: Twice the size of int4, with no calibration, for a KL of 0.0013 in 8 s.
method: rtn
bits: 8
group_size: auto
