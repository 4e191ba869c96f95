"""Random te programs with scatters, recurrences, ragged rows and combiners of their own."""

from tvm import te, tirx, topi

from dlhub._compiler.ops import loops
from dlhub._compiler.ops.loops import assign, written_by
from support.nests import Nest


def _with(at, axis, position):
    return (*at[:axis], position, *at[axis + 1 :])


def for_each(shape, body):
    return loops.for_each([n.astype("int64") for n in shape], body)


class IrregularNest(Nest):
    def choices(self):
        own = IrregularNest
        return [
            *(own.scatter, own.recurrence, own.coupled_recurrence, own.ragged) * 2,
            *(own.argmax, own.own_combiner, own.signs, own.wrapped, own.shear, own.mirrored),
            *(own.online_sum, own.spread_convolution, own.depthwise, own.pairs, Nest.window),
            *(Nest.arithmetic, Nest.choice, Nest.transpose, Nest.reduction, Nest.normalization) * 2,
            *(Nest.gather, Nest.flip),
        ]

    def _axis(self, x):
        return self.chance.choice([0, len(x.shape) - 1, self.chance.randrange(len(x.shape))])

    def _numbers(self, shape):
        """A new input of integers that aren't negative."""
        numbers = self._input(shape, "int32")
        self._limits[numbers.name] = None
        return numbers

    def scatter(self, x):
        axis, (ids, count) = self._axis(x), (self._numbers([13]), self.chance.choice([1, 5, 70]))
        exact = [tirx.Add, tirx.Sub] * ("16" not in self.dtype)
        combine = self.chance.choice([*exact, tirx.Max, lambda old, new: new])
        by = self.chance.choice([[axis], [axis], range(len(x.shape))])
        shape = _with(tuple(x.shape), axis, tirx.const(count))

        def statements(y):
            def join(*at):
                place = _with(at, axis, ids[sum(at[a] for a in by) % 13] % count)
                return assign(y, place, combine(y[place], x[at]))

            return [
                for_each(shape, lambda *at: assign(y, at, self._number(1))),
                for_each(x.shape, join),
            ]

        return written_by(shape, self.dtype, [x, ids], statements, "scattered")

    def recurrence(self, x):
        axis, delay = self._axis(x), self.chance.choice([1, 1, 2])
        combine = self.chance.choice([tirx.Sub, tirx.Max, lambda old, new: tirx.Sub(new, old)])

        def statements(y):
            def step(*at):
                later = combine(y[_with(at, axis, at[axis] - delay)], x[at])
                return assign(y, at, tirx.if_then_else(at[axis] >= delay, later, x[at]))

            return [for_each(x.shape, step)]

        return topi.identity(written_by(x.shape, self.dtype, [x], statements, "recurrence"))

    def coupled_recurrence(self, x):
        """Backwards, with its steps outermost and two nests in each."""
        axis = self._axis(x)
        length, rest = x.shape[axis], [n for a, n in enumerate(x.shape) if a != axis]
        # Its second nest may read across the last axis, whose points are then not independent.
        mirrors = bool(rest) and self.chance.random() < 0.3

        def statements(y):
            def step(t):
                def place(at, position):
                    return (*at[:axis], position, *at[axis:])

                def first(*at):
                    now, past = place(at, length - 1 - t), place(at, length - t)
                    value = tirx.if_then_else(t > 0, tirx.Sub(x[now], y[past]), x[now])
                    return assign(y, now, value)

                def second(*at):
                    other = (*at[:-1], rest[-1] - 1 - at[-1]) if mirrors else at
                    now = place(at, length - 1 - t)
                    value = tirx.Min(y[place(other, length - 1 - t)], self._number(2))
                    return assign(y, now, tirx.Max(value, x[now]))

                return tirx.stmt_seq(for_each(rest, first), for_each(rest, second))

            return [for_each([length], step)]

        return topi.identity(written_by(x.shape, self.dtype, [x], statements, "coupled"))

    def ragged(self, x):
        """Its rows may overlap, and may end before they start."""
        axis, ends, reducer = self._axis(x), self._numbers([self._size(70), 2]), self._reducer()
        n, is_sparse = x.shape[axis].astype("int32"), self.chance.random() < 0.5
        columns = self._numbers([40])

        def element(*at):
            limit = tirx.min(n * 40, 40) if is_sparse else tirx.min(n, 200)
            k = te.reduce_axis(tuple(ends[at[axis], end] % (limit + 1) for end in (0, 1)))
            return reducer(x[_with(at, axis, columns[k] % n if is_sparse else k)], k)

        y = te.compute(_with(tuple(x.shape), axis, ends.shape[0]), lambda *at: element(*at))
        return self._small(y)

    def _small(self, x):
        """The identity of a maximum would make later sums inexact."""
        low, high = self._number(0 if self.dtype == "uint8" else -9), self._number(9)
        return te.compute(x.shape, lambda *at: te.min(te.max(x[at], low), high))

    def _over_one_axis(self, x, reduce):
        axis = self._axis(x)
        k = te.reduce_axis((0, x.shape[axis]))
        shape = [n for a, n in enumerate(x.shape) if a != axis]
        return te.compute(shape, lambda *at: reduce(x[(*at[:axis], k, *at[axis:])], k))

    def argmax(self, x):
        axis = self._axis(x)
        padded = topi.nn.pad(
            x, [int(a == axis) for a in range(len(x.shape))], None, self._number(0)
        )
        places = self.chance.choice([topi.argmax, topi.argmin])(
            padded, axis, select_last_index=self.chance.random() < 0.3
        )
        return te.compute(places.shape, lambda *at: (places[at] % 7).astype(self.dtype))

    def own_combiner(self, x):
        """The two largest terms."""

        def merged(a, b):
            return te.max(a[0], b[0]), te.max(te.min(a[0], b[0]), te.max(a[1], b[1]))

        zero = self._number(0)
        both = te.comm_reducer(merged, lambda *_: (zero, zero))
        first, second = self._over_one_axis(x, lambda term, k: both((term, zero), k))
        return te.compute(first.shape, lambda *at: first[at] + second[at])

    def signs(self, x):
        one = self._number(1)
        product = te.comm_reducer(lambda a, b: a * b, lambda _: one)
        other = self._number(3 if "int" in self.dtype else -1)
        return self._over_one_axis(
            x, lambda term, k: product(tirx.Select(term > one, other, one), k)
        )

    def wrapped(self, x):
        shifts = [self.chance.choice([-70, -3, -1, 0, 1, 2, 17]) for _ in range(2)]

        def element(read, i, n):
            return read((i + shifts[0]) % n) - read((i + shifts[1] + n) % n)

        return self._along(x, lambda n: n, element)

    def mirrored(self, x):
        def element(read, i, n):
            place = (i - 3) % te.max(2 * n, 1)
            return te.if_then_else(n > 0, read(te.min(place, 2 * n - 1 - place)), self._number(0))

        return self._along(x, lambda n: n + 7, element)

    def shear(self, x):
        """Each row is rolled by its own number, and may wrap around more than once."""
        more, n = self.chance.choice([0, 0, 5]), x.shape[-1]

        def element(*at):
            value = x[(*at[:-1], (at[-1] - 3 * sum(at[:-1])) % n)]
            return te.if_then_else(n > 0, value, self._number(0)) if more else value

        return te.compute([*x.shape[:-1], n + more], lambda *at: element(*at))

    def online_sum(self, x):
        """Its terms are far apart, so each exponential is 0 or 1."""
        if self.dtype not in ("float32", "float64"):
            return self.own_combiner(x)

        def merged(a, b):
            high = te.max(a[0], b[0])
            return high, a[1] * te.exp(a[0] - high) + b[1] * te.exp(b[0] - high)

        online = te.comm_reducer(merged, lambda *_: (self._number(-1e30), self._number(0)))
        return self._over_one_axis(x, lambda term, k: online((term * self._number(1000), term), k))[
            1
        ]

    def spread_convolution(self, x):
        """A transposed convolution along the last axis, over channels along the first."""
        if len(x.shape) < 2 or "16" in self.dtype:
            return self.window(x)
        step, width, zero = (
            self.chance.choice([2, 3]),
            self.chance.choice([2, 3, 4]),
            self._number(0),
        )
        channels, length = x.shape[0], x.shape[-1]
        weights = self._input([5, self.chance.choice([3, 16, 20]), width])
        c, k = te.reduce_axis((0, channels)), te.reduce_axis((0, width))
        skips = self.chance.random() < 0.5

        def element(o, *at):
            place = at[-1] + k - 1
            is_input = te.all(place >= 0, place < length * step, (place % step).equal(0))
            value, weight = x[(c, *at[:-1], place // step)], weights[c % 5, o, k]
            if skips:
                return te.sum(te.if_then_else(is_input, value * weight, zero), [c, k])
            return te.sum(te.if_then_else(is_input, value, zero) * weight, [c, k])

        return te.compute(
            [weights.shape[1], *x.shape[1:-1], length * step], lambda *at: element(*at)
        )

    def depthwise(self, x):
        if len(x.shape) < 3:
            return self.window(x)
        step, reducer, rank = self.chance.choice([1, 1, 2]), self._reducer(), len(x.shape)
        padded = topi.nn.pad(x, [0] * (rank - 2) + [1, 1], pad_value=self._number(0))
        weights, taps = self._input([7, 3, 3]), [te.reduce_axis((0, 3)) for _ in range(2)]

        def element(*at):
            places = [i * step + k for i, k in zip(at[-2:], taps, strict=True)]
            return reducer(padded[(*at[:-2], *places)] * weights[(at[-3] % 7, *taps)], taps)

        shape = [*x.shape[:-2], *((n + step - 1) // step for n in x.shape[-2:])]
        return te.compute(shape, lambda *at: element(*at))

    def pairs(self, x):
        """Each row against every other, as in N-body forces."""
        if len(x.shape) < 2:
            return self.window(x)
        j, reducer = te.reduce_axis((0, tirx.min(x.shape[-2], 20))), self._reducer()
        return te.compute(x.shape, lambda *at: reducer(x[(*at[:-2], j, at[-1])] - x[at], j))
