"""Linear discriminant analysis from one pass over the features, in float64 on the host."""

import numpy as np

CHUNK = 1024  # rows are summed at least this many at a time, which keeps the products quick
LARGEST = 2**28  # numbers in the rows that are held, or in their covariance: 2 GB


class Moments:
    """Weighted sums of the features, their products and their classes.

    Rows are held as they are until they outnumber the units, as that is the smaller side.
    """

    def __init__(self, units: int, classes: int) -> None:
        self.totals, self.squared_totals = np.zeros(classes), np.zeros(classes)
        self.sums = np.zeros((classes, units))
        self.products: np.ndarray | None = None
        self.held: list[np.ndarray] = []  # rows, times the roots of their weights
        self.count = 0  # of those

    def add(self, rows: np.ndarray, memberships: np.ndarray) -> None:
        """`memberships` holds each row's weight in each class."""
        units, present = rows.shape[1], np.flatnonzero(memberships.any(axis=0))
        self.totals += memberships.sum(axis=0)
        self.squared_totals += np.square(memberships).sum(axis=0)
        self.sums[present] += memberships[:, present].T @ rows
        self.held.append(rows * np.sqrt(memberships.sum(axis=1, keepdims=True)))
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

    With class means m taken from the overall mean μ, and S = (C_class + tr(C_class) / D · I) / 2:

        w = S⁻¹ m        b = −w · (μ + m / 2) + ln(the class's share) + the noise in w · m / 2
    """
    products, sums, basis = moments.on_smaller_side()
    seen, total = moments.totals > 0, moments.totals.sum()
    shares, mean = moments.totals[seen] / total, sums.sum(axis=0) / total
    means = sums[seen] / moments.totals[seen, None] - mean
    c_mix = products / total - np.outer(mean, mean)
    c_class = c_mix - (means.T * shares) @ means
    if np.trace(c_mix) <= 1e-12 * (mean @ mean):
        raise ValueError("Every sample gives the head the same features. Check the inputs.")

    # With one sample a class, C_class is 0, and this leaves the nearest class mean.
    ridge = max(np.trace(c_class), 1e-6 * np.trace(c_mix)) / moments.sums.shape[1]
    inverse = np.linalg.inv((c_class + ridge * np.eye(len(mean))) / 2)
    kernel = inverse @ means.T
    # The mean of few samples seems further out than it is, which would count against its class.
    noise = np.vdot(inverse, c_class) * moments.squared_totals[seen] / moments.totals[seen] ** 2
    at_mean = (noise - np.sum(means.T * kernel, axis=0)) / 2

    # A softmax ignores what all logits share. Overconfident ones would train badly.
    kernel, at_mean = kernel - kernel.mean(axis=1, keepdims=True), at_mean - at_mean.mean()
    deviation = np.sqrt(np.mean(np.sum(kernel * (c_mix @ kernel), axis=0) + at_mean**2))
    scale = spread / max(deviation, spread)
    at_mean += np.log(shares) - np.log(shares).mean()
    whole_kernel, bias = np.zeros((len(mean), len(seen))), np.full(len(seen), -spread)
    whole_kernel[:, seen], bias[seen] = scale * kernel, scale * (at_mean - mean @ kernel)
    if not use_bias:  # it goes into the direction along which the features stay nearest to 1
        steady = np.linalg.solve(c_mix + ridge * np.eye(len(mean)), mean)
        whole_kernel += np.outer(steady / (1 + mean @ steady), bias)
    return whole_kernel if basis is None else basis @ whole_kernel, bias
