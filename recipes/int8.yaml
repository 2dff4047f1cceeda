description: Nearly lossless, at twice the size of int4. Needs no calibration.
method: rtn
bits: 8
group_size: auto
