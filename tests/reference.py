"""The equations as naive float64 loops, and their gradients by complex-step differentiation.

Nothing here shares code or algebra with the library: no Gram matrices, no derived gradients
(except `cdm_gradient`, which the complex step checks).
"""

import numpy as np


def memberships(labels):
    labels = np.asarray(labels)
    if labels.ndim == 2 and labels.shape[1] > 1:
        labels = labels.astype("float64")
        totals = labels.sum(axis=1, keepdims=True)
        return labels / np.where(totals > 0, totals, np.inf)
    ids = labels.ravel()
    return np.stack([(ids == k) & (ids >= 0) for k in np.unique(ids)], axis=1).astype("float64")


def covariance(rows, weights):
    """Equations 4 and 5."""
    mean = sum(w * row for w, row in zip(weights, rows, strict=True)) / weights.sum()
    deviations = rows - mean
    return (weights[:, None] * deviations).T @ deviations / weights.sum()


def covariances(rows, labels, weights=None):
    """C_mix, and C_class of equations 6 to 8."""
    member = memberships(labels)
    weights = member.sum(axis=1) * (1 if weights is None else weights)
    within_class = 0
    for column in member.T:
        if (weights * column).sum() > 0:
            share = (weights * column).sum() / weights.sum()
            within_class = within_class + share * covariance(rows, weights * column)
    return covariance(rows, weights), within_class


def total_correlation(matrix):
    """Equations 10 and 11."""
    return sum((matrix[i, :i] ** 2).sum() for i in range(len(matrix)))


def cdm(rows, labels, weights=None):
    mix, within_class = covariances(rows, labels, weights)
    return np.log(total_correlation(mix)) - np.log(total_correlation(within_class))


def classmates(labels, weights):
    """For each row, the weight of its class. A soft row counts for its largest classes."""
    tops = [set(np.flatnonzero(row == row.max())) for row in memberships(labels)]
    totals = {
        k: sum(w for w, top in zip(weights, tops, strict=True) if k in top)
        for k in set().union(*tops)
    }
    return np.array([np.mean([totals[k] for k in top]) for top in tops])


def strength(labels, weights, units):
    share = (weights / weights.sum())[weights > 0]
    class_share = (classmates(labels, weights) / weights.sum())[weights > 0]
    classes, entropy = (share / class_share).sum(), -(share * np.log(class_share)).sum()
    balance = entropy / np.log(max(classes, 2))
    return balance**2 * min(1, units / (4 * classes)) / max(classes, 14)


def trimmed(rows, labels, weights, trim):
    member = memberships(labels)
    means = [(weights * m) @ rows / ((weights * m).sum() or 1) for m in member.T]
    distances = np.array(
        [((row - m @ means) ** 2).sum() for row, m in zip(rows, member, strict=True)]
    )
    usual = weights @ distances / weights[classmates(labels, weights) > weights * (1 + 1e-9)].sum()
    usual_in_class = member @ [
        (weights * m) @ distances / ((weights * m).sum() or 1) for m in member.T
    ]
    return weights * (distances <= trim * np.maximum(usual, usual_in_class))


def logdet(rows, labels, weights=None, trim=1.5, layer=False):
    weights = memberships(labels).sum(axis=1) * (1 if weights is None else weights)
    kept = weights if trim is None else trimmed(rows.real, labels, weights, trim)
    mix, within_class = covariances(rows, labels, kept)
    gain = 32 / np.trace(mix)
    ratio = np.linalg.solve(np.eye(len(mix)) + gain * mix, np.eye(len(mix)) + gain * within_class)
    value = strength(labels, weights, rows.shape[1]) * np.log(np.linalg.det(ratio))
    share = loss_share(labels, weights) / (1 + 20 / np.trace(mix).real)
    return damped(share, value) if layer else value


def loss_share(labels, weights, scale=1):
    if np.ndim(labels) == 2 and labels[weights > 0].sum(axis=1).max() >= 2:
        scale = min(scale, 1 / labels.shape[1])
    return scale * min(1, weights[weights > 0].mean())


def prototype(rows, labels, state, kernel=None, weights=None, samples=0, capacity=1, scale=1):
    """The penalty, and the state for the next batch. `kernel` has a column for each class."""
    prototypes, seen, steps = (np.asarray(part, "float64") for part in state)
    count, units = prototypes.shape
    member = memberships(labels) if np.ndim(labels) == 2 else np.equal.outer(labels, range(count))
    weights = member.sum(axis=1) * (1 if weights is None else weights)
    scale = loss_share(labels, weights, scale)
    weights = weights / weights.sum()
    variance = np.trace(covariance(rows, weights))
    rows = (rows - weights @ rows) / np.sqrt(variance)
    directions = np.array([each / (np.linalg.norm(each) or 1) for each in prototypes])
    overlap, hits, shares = 0, 0, np.zeros(count)
    updated = prototypes * (1 - 0.1 * np.minimum(member[weights > 0].sum(axis=0), 1))[:, None]
    for row, label, weight in zip(rows, member, weights, strict=True):
        odds = max(count, 10) ** (1.5 * directions @ row)
        overlap += weight * label @ np.sqrt(odds / odds.sum())
        trust = label @ (odds / odds.sum()) ** 0.25
        updated += weight * (trust * np.outer(label - odds / odds.sum(), row)).real
        top = (label == label.max()) / (label == label.max()).sum()
        shares += top * (weight > 0) / (weights > 0).sum()
        hits += weight * top[odds.real == odds.real.max()].sum()
    features, head = -2 * np.log(overlap), 0
    pull = (steps / (steps + 200)) ** 2 / (2 + 8 * np.log(count) ** 2 / variance.real)
    if kernel is not None:
        cosines = [w @ d / np.sqrt(w @ w) for w, d in zip(kernel.T, directions, strict=True)]
        cosines = list(
            map(damped, np.linalg.norm(kernel.real, axis=0).clip(0, 1), cosines, strict=True)
        )
        head = 0.3 * np.log(count) * np.mean(100 / (100 + seen) * (1 - np.array(cosines)))
        few = min(1, 40 * count / (samples or 1)) ** 2
        head = damped(few, head)
        pull = (few + (1 - few) * hits**2) * max(0, (shares @ cosines).real) ** 3
    sums = [directions[start::64].sum(axis=0) for start in range(min(count, 64))]
    variances = np.linalg.svd(sums, compute_uv=False) ** 2
    rank = variances.sum() ** 2 / ((variances**2).sum() or 1)
    value = damped(min(1, rank / 7) ** 3, damped(pull, features) + head)
    value = scale * damped(min(1, capacity / (32 * samples)) ** 2 if samples else 1, value)
    shares = shares[shares > 0]
    balance = -(shares * np.log(shares)).sum() / np.log(len(shares))
    room = min(1, units / (8 * np.log(count)))
    state = updated, seen + member[weights > 0].sum(axis=0), steps + 1
    sample = min(1, ((weights > 0).sum() - 1) / 7)
    return (balance * room) ** 2 * sample * (1 - 1 / count) * value, state


def damped(share, value):
    """The same value, with a share of its `slope`."""
    return value.real + share * (value - value.real)


def decov(rows, labels=None, weights=None):
    return total_correlation(covariance(rows, np.ones(len(rows)) if weights is None else weights))


def edm(rows, labels=None, weights=None, groups=4):
    group = np.array([unit * groups // rows.shape[1] for unit in range(rows.shape[1])])
    means = [rows[:, group == number].mean(axis=1) for number in np.unique(group)]
    return decov(np.stack(means, axis=1), None, weights)


def slope(penalty, rows, direction, *args):
    """The derivative along a direction, exact to rounding because nothing is subtracted."""
    step = 1e-20 * np.abs(rows).max()
    return penalty(rows + 1j * step * direction, *args).imag / step


def gradient(penalty, rows, *args):
    units = np.eye(rows.size).reshape(-1, *rows.shape)
    return np.reshape([slope(penalty, rows, unit, *args) for unit in units], rows.shape)


def cdm_gradient(rows, labels):
    """The chain rule through equations 4 to 11, for sizes that `gradient` is too slow for."""
    within = np.array(
        [row - rows[labels == k].mean(axis=0) for row, k in zip(rows, labels, strict=True)]
    )
    terms = []
    for matrix, deviations in zip(
        covariances(rows, labels), (rows - rows.mean(axis=0), within), strict=True
    ):
        off_diagonal = matrix - np.diag(np.diag(matrix))
        terms.append(2 * deviations @ off_diagonal / len(rows) / total_correlation(matrix))
    return terms[0] - terms[1]
