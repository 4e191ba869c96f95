"""Each of `numpy_functions` as one would write it in te, under the same name."""

import math

from tvm import te, tirx, topi


def _over(extent):
    return te.reduce_axis((0, extent))


def _row_means(x, term):
    k = _over(x.shape[1])
    total = te.compute(x.shape[:1], lambda i: te.sum(term(i, k), k))
    return te.compute(total.shape, lambda i: total[i] / x.shape[1].astype(x.dtype))


def rms_norm(x, w):
    squares = _row_means(x, lambda i, k: x[i, k] * x[i, k])
    root = te.compute(squares.shape, lambda i: te.sqrt(squares[i] + 1e-5))
    return te.compute(x.shape, lambda i, j: x[i, j] / root[i] * w[j])


def layer_norm(x, w):
    mean = _row_means(x, lambda i, k: x[i, k])
    variance = _row_means(x, lambda i, k: (x[i, k] - mean[i]) * (x[i, k] - mean[i]))
    root = te.compute(mean.shape, lambda i: te.sqrt(variance[i] + 1e-5))
    return te.compute(x.shape, lambda i, j: (x[i, j] - mean[i]) / root[i] * w[j])


def softmax(x):
    return topi.nn.softmax(x)


def gelu(x):
    def curve(v):
        return 0.5 * v * (1 + te.tanh(math.sqrt(2 / math.pi) * (v + 0.044715 * v * v * v)))

    return te.compute(x.shape, lambda i, j: curve(x[i, j]))


def cross_entropy(logits, labels):
    peak, k, row = topi.max(logits, 1), _over(logits.shape[1]), _over(logits.shape[0])
    total = te.compute(peak.shape, lambda i: te.sum(te.exp(logits[i, k] - peak[i]), k))
    losses = te.compute(peak.shape, lambda i: te.log(total[i]) + peak[i] - logits[i, labels[i]])
    return te.compute((), lambda: te.sum(losses[row], row)) / logits.shape[0].astype(logits.dtype)


def mlp(x, first, second):
    return topi.matmul(topi.nn.relu(topi.matmul(x, first)), second)


def attention(q, k, v):
    (heads, length, width), d, t = q.shape, _over(q.shape[2]), _over(k.shape[1])
    shape, scale = (heads, length, k.shape[1]), te.rsqrt(width.astype(q.dtype))
    scores = te.compute(shape, lambda h, i, j: te.sum(q[h, i, d] * k[h, j, d], d))
    weights = topi.nn.softmax(
        te.compute(shape, lambda h, i, j: tirx.Select(j <= i, scores[h, i, j] * scale, -math.inf))
    )
    return te.compute(q.shape, lambda h, i, j: te.sum(weights[h, i, t] * v[h, t, j], t))


def rotary(x, angles):
    cos, sin, half = topi.cos(angles), topi.sin(angles), angles.shape[1]

    def element(h, i, j):
        first = x[h, i, j] * cos[i, j] - x[h, i, j + half] * sin[i, j]
        second = x[h, i, j - half] * sin[i, j - half] + x[h, i, j] * cos[i, j - half]
        return te.if_then_else(j < half, first, second)

    return te.compute(x.shape, element)


def distances(x, centers):
    k = _over(x.shape[1])

    def element(i, j):
        return te.sum((x[i, k] - centers[j, k]) * (x[i, k] - centers[j, k]), k)

    return te.compute((x.shape[0], centers.shape[0]), element)


def nearest_center(x, centers):
    return topi.argmin(distances(x, centers), 1)


def spelled_product(a, b):
    return topi.matmul(a, b)


def bilinear(x, w, y):
    return topi.sum(topi.matmul(x, w) * y, 1)


def gravity(places, masses):
    squares, k = distances(places, places) + 0.01, _over(places.shape[0])
    pulls = te.compute(
        squares.shape, lambda i, j: masses[j] / (squares[i, j] * te.sqrt(squares[i, j]))
    )
    return te.compute(
        places.shape, lambda i, d: te.sum((places[k, d] - places[i, d]) * pulls[i, k], k)
    )


def laplacian(u):
    def element(i, j):
        return u[i + 2, j + 1] + u[i, j + 1] + u[i + 1, j + 2] + u[i + 1, j] - 4 * u[i + 1, j + 1]

    return te.compute((u.shape[0] - 2, u.shape[1] - 2), element)


def diffusion(u):
    h, w = u.shape

    def element(i, j):
        around = u[(i - 1) % h, j] + u[(i + 1) % h, j] + u[i, (j - 1) % w] + u[i, (j + 1) % w]
        return u[i, j] + 0.1 * around

    return te.compute(u.shape, element)


def blur(image):
    def at(*place):
        return image(
            *(te.min(te.max(i, 0), n - 1) for i, n in zip(place, image.shape, strict=True))
        )

    return te.compute(
        image.shape, lambda i, j: sum(at(i + y, j + z) for y in (-1, 0, 1) for z in (-1, 0, 1)) / 9
    )


def max_pool(x):
    (n, h, w), y, z = x.shape, _over(2), _over(2)
    return te.compute(
        (n, h // 2, w // 2), lambda c, i, j: te.max(x[c, 2 * i + y, 2 * j + z], [y, z])
    )


def running_sum(x):
    return topi.cumsum(x, -1)
