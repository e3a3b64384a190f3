"""Default hyperparameters that several losses share."""

#: Sets the penalty tau = KAPPA * p of ridge-OT and KL-UOT, where p is the number of features.
KAPPA = 0.01
#: The relative ridge of the transport losses: Bures, ridge-OT and KL-UOT.
TRANSPORT_EPS = 1e-4
#: The relative ridge of the affine-invariant losses: AIRM, correlation AIRM and the scale quotient.
AFFINE_EPS = 1.0
