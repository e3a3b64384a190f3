"""The value and closed-form gradient of each family of losses.

A covariance kernel takes float64 factors X [..., n, p] and Y [..., m, p], where XᵀX and YᵀY are the
two covariances. The `backward` function that it returns reuses buffers, so call it only once.

Docstrings cite the equations of chapter 01 (notebooks/01_ridge_ot.py) and chapter 02
(notebooks/02_scale_quotient.py).
"""
