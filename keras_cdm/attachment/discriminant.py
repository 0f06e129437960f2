"""Linear discriminant analysis from one pass over the features, in float64 on the host."""

import numpy as np

CHUNK = 1024  # rows are summed at least this many at a time, which keeps the products quick
LARGEST = 2**28  # numbers in the rows that are held, or in their covariance: 2 GB


class Moments:
    """Weighted sums of the features, their products and their classes.

    Rows are held as they are until they outnumber the units, as that is the smaller side.
    """

    def __init__(self, units: int, classes: int) -> None:
        self.totals, self.squared_weights = np.zeros(classes), 0.0
        self.sums, self.squares = np.zeros((classes, units)), np.zeros(units)
        self.products: np.ndarray | None = None
        self.held: list[np.ndarray] = []  # rows, times the roots of their weights
        self.count = 0  # of those

    def add(self, rows: np.ndarray, memberships: np.ndarray) -> None:
        """`memberships` holds each row's weight in each class."""
        units, present = rows.shape[1], np.flatnonzero(memberships.any(axis=0))
        self.totals += memberships.sum(axis=0)
        self.squared_weights += np.square(memberships.sum(axis=1)).sum()
        self.sums[present] += memberships[:, present].T @ rows
        self.held.append(rows * np.sqrt(memberships.sum(axis=1, keepdims=True)))
        self.squares += np.einsum("ij,ij->j", self.held[-1], self.held[-1])
        self.count += len(rows)
        if min(self.count, units) * units > LARGEST:
            raise ValueError(
                f"The head takes {units:,} features, too many for `fit_head` with over "
                f"{LARGEST // units:,} samples. Pool the features before the head, or give fewer."
            )
        if self.count >= (CHUNK if self.products is not None else max(CHUNK, units)):
            self._sum_products()

    def _sum_products(self) -> np.ndarray:
        rows = np.concatenate([self.sums[:0], *self.held])
        self.products = rows.T @ rows if self.products is None else self.products + rows.T @ rows
        self.held, self.count = [], 0
        return self.products

    def on_smaller_side(self) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """The products and the class sums, and the basis that they are in if not the units'."""
        if self.products is not None or self.count >= self.sums.shape[1]:
            return self._sum_products(), self.sums, None
        basis, coordinates = np.linalg.qr(np.concatenate(self.held).T)
        return coordinates @ coordinates.T, self.sums @ basis, basis


def discriminant(moments: Moments, spread: float, use_bias: bool) -> tuple[np.ndarray, np.ndarray]:
    """The (units, classes) kernel and the bias, for logits that deviate by at most `spread`.

    With class means m taken from their centre c, and S = C_class shrunk towards a multiple of I:

        w = S⁻¹ m        b = −w · (c + m / 2) + ln(the class's share)
    """
    products, sums, basis = moments.on_smaller_side()
    seen, total, units = moments.totals > 0, moments.totals.sum(), moments.sums.shape[1]
    shares, mean = moments.totals[seen] / total, sums.sum(axis=0) / total
    means = sums[seen] / moments.totals[seen, None] - mean
    c_mix = products / total - np.outer(mean, mean)
    c_class = c_mix - (means.T * shares) @ means
    if np.trace(c_mix) <= 1e-12 * (mean @ mean):
        raise ValueError("Every sample gives the head the same features. Check the inputs.")

    # The errors of a covariance's eigenvalues grow as √(D / N). With one sample a class, C_class
    # is 0, and the ridge alone leaves the nearest class mean.
    shrinkage = np.sqrt(units * moments.squared_weights) / total
    ridge = shrinkage * _typical_variance(moments) * np.eye(len(mean))
    centre = means.mean(axis=0)
    kernel = np.linalg.solve((c_class + ridge) / (1 + shrinkage), (means - centre).T)
    kernel, means = _levelled(kernel, means - centre)
    at_mean = -np.sum((centre + means / 2).T * kernel, axis=0)

    # A softmax ignores what all logits share. Overconfident ones would train badly.
    kernel, at_mean = kernel - kernel.mean(axis=1, keepdims=True), at_mean - at_mean.mean()
    deviation = np.sqrt(np.mean(np.sum(kernel * (c_mix @ kernel), axis=0) + at_mean**2))
    # A kernel larger than a new layer's would speed up the layers below, as a higher learning rate
    # does, and they would learn wrong labels by heart.
    glorot_norm = np.sqrt(2 * units * len(seen) / (units + len(seen)))
    scale = 1 / max(1, deviation / spread, np.linalg.norm(kernel) / glorot_norm)
    at_mean += np.log(shares) - np.log(shares).mean()
    whole_kernel, bias = np.zeros((len(mean), len(seen))), np.full(len(seen), -spread)
    whole_kernel[:, seen], bias[seen] = scale * kernel, scale * (at_mean - mean @ kernel)
    if not use_bias:  # it goes into the direction along which the features stay nearest to 1
        steady = np.linalg.solve(c_mix + ridge, mean)
        whole_kernel += np.outer(steady / (1 + mean @ steady), bias)
    return whole_kernel if basis is None else basis @ whole_kernel, bias


def _typical_variance(moments: Moments) -> float:
    """The mean of C_class's diagonal, with the few largest units cut down.

    One far larger unit, such as a raw column beside pretrained features, would drown the others.
    """
    seen, total = moments.totals > 0, moments.totals.sum()
    mix = moments.squares / total - np.square(moments.sums.sum(axis=0) / total)
    within = (moments.squares - (1 / moments.totals[seen]) @ np.square(moments.sums[seen])) / total
    variances = np.maximum(within, 1e-6 * mix)
    usual = np.quantile(variances[mix > 1e-12 * moments.squares / total], 0.9)
    return float(np.minimum(variances, 10 * usual).mean())


def _levelled(kernel: np.ndarray, means: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Bring the class means to about one distance from their centre.

    In a network's features, a class shows in the direction more than in the distance. That fails
    where classes lie along a line, as grades do, so it fades as the means span fewer dimensions.
    """
    gram = means @ kernel
    squares = gram.diagonal() + 1e-12 * np.trace(gram) + 1e-30
    dimensions = max(1, squares.sum() ** 2 / (np.sum(gram * gram) + 1e-60 * len(gram) ** 2))
    stretch = np.sqrt(np.median(squares) / squares) ** (1 - 1 / dimensions) ** 2
    return kernel * stretch, means * stretch[:, None]
