"""The equations as naive float64 loops, and their gradients by complex-step differentiation.

Nothing here shares code or algebra with the library: no Gram matrices, no derived gradients
(except `cdm_gradient`, which the complex step checks).
"""

import numpy as np
from scipy import stats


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


def label_rows(labels, count):
    return memberships(labels) if np.ndim(labels) == 2 else np.eye(count + 1)[labels, :count]


def class_counts(member):
    """A row counts for its largest classes, in equal parts."""
    return sum(np.isclose(row, row.max()) / np.isclose(row, row.max()).sum() for row in member)


def labelled(rows, member, weights):
    weights = np.ones(len(rows)) if weights is None else np.asarray(weights, "float64")
    kept = (weights > 0) & (member.reshape(len(rows), -1).sum(axis=1) > 0)
    return rows[kept], member[kept], weights[kept]


def overlap_loss(logits, member, weights):
    """b² · −2 ln mean √p[label], where the weights scale it as they scale the task's loss."""
    p = [np.exp(row) / np.exp(row).sum() for row in logits]
    roots = [np.dot(label, np.sqrt(row)) for label, row in zip(member, p, strict=True)]
    counts = class_counts(member)
    counts = counts[counts > 0]
    b = stats.entropy(counts) / np.log(len(counts)) if len(counts) > 1 else 0
    return b**2 * -2 * np.log(np.average(roots, weights=weights)) * weights.mean(), np.array(p)


def prototype(rows, labels, prototypes, weights=None, sigmoid=False):
    """The manual's equations: the bare penalty, and the next prototypes."""
    count, prototypes = len(prototypes), np.asarray(prototypes, "float64")
    member = np.stack([labels, 1 - labels], 1) if sigmoid else label_rows(labels, count)
    rows, member, weights = labelled(rows, member, weights)
    x = rows - np.average(rows, 0, weights)
    x = x / np.sqrt(np.trace(covariance(rows, weights)))
    units = [
        each / np.linalg.norm(each) if np.abs(each).max() > 1e-6 else 0 * each
        for each in prototypes
    ]
    logits = 1.5 * np.log(max(count, 10)) * np.array([[row @ u for u in units] for row in x])
    if sigmoid:  # each output is a task of its own, with two classes
        tasks = [
            overlap_loss(np.outer(logits[:, k], [0.5, -0.5]), member[..., k], weights)
            for k in range(count)
        ]
        value, p = np.mean([v for v, _ in tasks]), np.stack([p[:, 0] for _, p in tasks], 1)
        member, present = member[:, 0], (member[:, 0] > 0.5).any(axis=0)
    else:
        (value, p), present = overlap_loss(logits, member, weights), class_counts(member) > 0
    errors = [np.average((member - p)[:, [k]] * x, 0, weights).real for k in range(count)]
    return value, np.where(present, 0.9, 1)[:, None] * prototypes + errors


def logit_variance(logits, labels, history, weights=None, sigmoid=False):
    """The bare penalty, after a `history` of earlier batches of (logits, labels, weights)."""
    if sigmoid or logits.shape[1] == 1:

        def two_classes(z, y, k):
            y = np.reshape(y, (len(y), -1))[:, k]
            return np.outer(z[:, k], [-0.5, 0.5]), np.stack([1 - y, y], 1)

        return np.mean(
            [
                logit_variance(
                    *two_classes(logits, labels, k),
                    [(*two_classes(z, y, k), w) for z, y, w in history],
                    weights,
                )
                for k in range(logits.shape[1])
            ]
        )
    count = logits.shape[1]
    means, counts = np.zeros((count, count)), np.zeros(count)
    for z, y, w in history:
        z, member, w = labelled(z - z.mean(axis=1, keepdims=True), label_rows(y, count), w)
        for k, new in enumerate(class_counts(member)):
            if new:
                pair = [means[k], np.average(z, 0, w * member[:, k])]
                means[k], counts[k] = np.average(pair, 0, [min(counts[k], 8), new]), counts[k] + new
    seen = counts > 0
    e = stats.hmean(counts[seen] + 8) / np.mean(counts[seen] + 8) if seen.sum() > 1 else 0
    losses = [
        w * label[seen].sum() * np.log(1 + np.mean((z - z.mean() - label @ means) ** 2))
        for z, label, w in zip(*labelled(logits, label_rows(labels, count), weights), strict=True)
    ]
    return e**2 * np.mean(losses)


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
