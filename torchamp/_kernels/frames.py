"""Belief propagation on many frames of one code. It restates `_factor_graphs/messages.py`.

Marginals have the shape (N, 2, frames) and messages (E, 2, frames). A thread takes one pack of
frames through all its steps, in a form that is half as large and so stays in the cache: a message
as its bias p0 - p1, and a bit as its odds p1 / p0.

`code` is (check starts, each slot's bit, each slot's edge, bit starts, each bit's slots), where
slots number the edges check by check. `numbers` are as in `messages.py`.
"""

import math
from typing import Any

import numpy as np
from numba import prange

from torchamp._kernels.launch import helper, kernel
from torchamp._kernels.messages import negligible, part
from torchamp._kernels.packs import (
    WIDTH,
    converted,
    larger,
    load,
    power,
    smaller,
    spread,
    store,
    unless_below,
)

_SUM_PRODUCT = (False, 1.0, 1.0)  # not min-sum, with no scale and no offset


@helper
def _read(array: Any, row: int, frames: Any, spare: Any) -> Any:
    """Some frames of a row. `frames` is (the first, how many, how many the array has)."""
    first = row * frames[2] + frames[0]
    if frames[1] == WIDTH:
        return load(array, first)
    for lane in range(WIDTH):  # the last pack is filled up with copies
        spare[lane] = array[first + min(lane, frames[1] - 1)]
    return load(spare, 0)


@helper
def _write(array: Any, row: int, frames: Any, spare: Any, pack: Any) -> None:
    first = row * frames[2] + frames[0]
    if frames[1] == WIDTH:
        store(array, first, pack)
        return
    store(spare, 0, pack)
    for lane in range(frames[1]):
        array[first + lane] = spare[lane]


@helper
def _law(bias: Any, half: Any, floor: Any) -> Any:
    return larger(half + half * bias, floor), larger(half - half * bias, floor)


@helper
def _limited(odds: Any, like: Any) -> Any:
    """Between a negligible probability and its inverse."""
    least = negligible(like)
    return smaller(larger(odds, spread(least, like)), spread(1 / least, like))


@helper
def _bias_of_sum(one: Any, other: Any, is_min_sum: bool, nothing: Any) -> Any:
    """Of two bits: the product of their biases. Min-sum keeps its sign, and the lesser size."""
    if is_min_sum:
        return larger(smaller(one, other), nothing - larger(one, other))
    return one * other


@helper
def _softened(bias: Any, scale: float, exp_offset: float, floor: Any, like: Any) -> Any:
    """The size L of its log ratio becomes scale * max(L - offset, 0)."""
    one, shift = spread(1, like), spread(exp_offset, like)
    zero, unit = _law(bias, spread(0.5, like), floor)
    odds = smaller(unit / zero * shift, one) * larger(unit / zero / shift, one)
    if scale != 1:
        odds = _limited(power(odds, spread(scale, like)), like)
    return (one - odds) / (one + odds)


@helper
def _check_pass(code: Any, work: Any, numbers: Any, kept: Any, rule: Any, squares: Any) -> None:
    """`kept` is each frame's damping. In turn, each new message goes straight into its bit."""
    in_turn, is_min_sum, scale, exp_offset = rule
    (starts, bits, _, _, _), (biases, odds, _, signs, cavities, before) = code, work
    floor, tie = spread(numbers[1], odds), spread(numbers[2], odds)
    one, half = spread(1, odds), spread(0.5, odds)
    nothing, keep = one - one, load(kept, 0)
    moved = nothing
    for check in range(len(starts) - 1):
        low, high, running = starts[check], starts[check + 1], load(signs, WIDTH * check)
        for slot in range(low, high):
            to_zero, zero = _law(load(biases, WIDTH * slot), half, floor)
            unit = load(odds, WIDTH * bits[slot]) * to_zero
            cavity = unless_below((zero - unit) / (zero + unit), tie, nothing)
            store(cavities, WIDTH * (slot - low), cavity)
            store(before, WIDTH * (slot - low), running)
            running = _bias_of_sum(running, cavity, is_min_sum, nothing)
        running, change = one, nothing
        for slot in range(high - 1, low - 1, -1):
            place, old = WIDTH * (slot - low), load(biases, WIDTH * slot)
            fresh = _bias_of_sum(running, load(before, place), is_min_sum, nothing)
            running = _bias_of_sum(running, load(cavities, place), is_min_sum, nothing)
            if scale != 1 or exp_offset != 1:
                fresh = _softened(fresh, scale, exp_offset, floor, odds)
            change = change + (fresh - old) * (fresh - old)
            new = keep * old + (one - keep) * fresh
            store(biases, WIDTH * slot, new)
            if in_turn:
                was, now, at = _law(old, half, floor), _law(new, half, floor), WIDTH * bits[slot]
                gain = was[0] * now[1] / (was[1] * now[0])
                store(odds, at, _limited(load(odds, at) * gain, odds))
        moved = moved + change
    store(squares, 0, half * moved)  # p0 and p1 each move by half as much as the bias


@part
def _bit_pass(code: Any, work: Any, numbers: Any) -> None:
    """In float64, where the product of all a bit's messages cannot underflow."""
    (_, _, _, starts, slots), (biases, odds, priors, _, _, _) = code, work
    wide = np.empty(0)
    floor, half = spread(numbers[1], odds), spread(0.5, odds)
    for bit in range(len(starts) - 1):
        zero = converted(load(priors, 2 * WIDTH * bit), wide)
        unit = converted(load(priors, 2 * WIDTH * bit + WIDTH), wide)
        for place in range(starts[bit], starts[bit + 1]):
            law = _law(load(biases, WIDTH * slots[place]), half, floor)
            zero, unit = zero * converted(law[0], wide), unit * converted(law[1], wide)
        store(odds, WIDTH * bit, _limited(converted(unit / zero, odds), odds))


@helper
def _lean(beliefs: Any, bit: int, frame: int) -> Any:
    """p0 - p1, from marginals. From odds, a number that has its sign, and equals it near 0."""
    if beliefs.ndim == 2:
        return (1 - beliefs[bit, frame]) / 2
    return beliefs[bit, 0, frame] - beliefs[bit, 1, frame]


@part
def _is_codeword(code: Any, signs: Any, beliefs: Any, frame: int, tie: float) -> bool:
    """Whether no check fails, or rests on a tie."""
    starts, bits = code[0], code[1]
    for check in range(len(starts) - 1):
        is_odd = signs[check, frame] < 0
        for slot in range(starts[check], starts[check + 1]):
            lean = _lean(beliefs, bits[slot], frame)
            if not abs(lean) > tie:
                return False
            is_odd ^= lean < 0
        if is_odd:
            return False
    return True


@part
def _unpack(code: Any, given: Any, frames: Any, work: Any) -> None:
    (mean, messages, all_priors, all_signs), (biases, odds, priors, signs, spare, _) = given, work
    for slot, edge in enumerate(code[2]):
        zero = _read(messages, 2 * edge, frames, spare)
        store(biases, WIDTH * slot, zero - _read(messages, 2 * edge + 1, frames, spare))
    for bit in range(len(odds) // WIDTH):
        zero, unit = _read(mean, 2 * bit, frames, spare), _read(mean, 2 * bit + 1, frames, spare)
        store(odds, WIDTH * bit, _limited(unit / zero, odds))
    for row in range(len(priors) // WIDTH):
        store(priors, WIDTH * row, _read(all_priors, row, frames, spare))
    for row in range(len(signs) // WIDTH):
        store(signs, WIDTH * row, _read(all_signs, row, frames, spare))


@part
def _pack(code: Any, work: Any, numbers: Any, frames: Any, mean: Any, messages: Any) -> None:
    biases, odds, _, _, spare, _ = work
    floor, one, half = spread(numbers[1], odds), spread(1, odds), spread(0.5, odds)
    no_chance, nothing = spread(2 * negligible(odds), odds), one - one  # for odds at their limit
    for slot, edge in enumerate(code[2]):
        zero, unit = _law(load(biases, WIDTH * slot), half, floor)
        _write(messages, 2 * edge, frames, spare, zero)
        _write(messages, 2 * edge + 1, frames, spare, unit)
    for bit in range(len(odds) // WIDTH):
        value = load(odds, WIDTH * bit)
        zero = one / (one + value)
        _write(mean, 2 * bit, frames, spare, unless_below(zero, no_chance, nothing))
        _write(mean, 2 * bit + 1, frames, spare, unless_below(value * zero, no_chance, nothing))


@part
def _run(
    code: Any, work: Any, numbers: Any, orders: Any, moved: Any, steps: Any, done: Any
) -> None:
    """A frame that is done gets the damping 1, and so stands still."""
    rule, (most, tol, may_decode, tie) = orders[:4], orders[4:]
    odds, signs = work[1].reshape(-1, WIDTH), work[3].reshape(-1, WIDTH)
    kept, squares = np.ones(WIDTH, numbers.dtype), np.empty(WIDTH, numbers.dtype)
    kept[: len(done)] = numbers[0]
    for _ in range(most):
        if rule[1:] == _SUM_PRODUCT:  # as a constant, it takes the other rules out of the loop
            _check_pass(code, work, numbers, kept, rule[:1] + _SUM_PRODUCT, squares)
        else:
            _check_pass(code, work, numbers, kept, rule, squares)
        _bit_pass(code, work, numbers)
        for lane in range(len(done)):
            if not done[lane]:
                steps[lane] += 1
                moved[lane] = math.sqrt(squares[lane] / (2 * len(code[1])))
                done[lane] = moved[lane] <= tol or (
                    may_decode and _is_codeword(code, signs, odds, lane, tie)
                )
                kept[lane] = 1 if done[lane] else numbers[0]
        if done.all():
            return


@part
def _decode(
    packs: Any, code: Any, given: Any, numbers: Any, orders: Any, room: Any, found: Any
) -> None:
    mean, messages, moved, steps, done = found
    own, count = packs[0], len(done)
    work = room[0][own], room[1][own], room[2][own], room[3][own], room[4][own], room[5][own]
    for first in range(WIDTH * packs[0], count, WIDTH * packs[1]):
        last = min(first + WIDTH, count)
        frames = first, last - first, count
        _unpack(code, given, frames, work)
        _run(code, work, numbers, orders, moved[first:last], steps[first:last], done[first:last])
        _pack(code, work, numbers, frames, mean, messages)


@kernel
def decode(
    threads: int, code: Any, given: Any, numbers: Any, orders: Any, room: Any, found: Any
) -> None:
    """Each frame runs until it is done, or for the most steps. All arrays are flat.

    Args:
        given: the marginals, the messages, the priors, and -1 for each odd check or else 1.
        orders: whether the checks take turns, whether by min-sum, the scale, and exp(offset),
            which must be 1 or more. Then the most steps, the tolerance, whether a codeword ends a
            run, and the difference within which marginals are tied.
        room: a row for each thread that is to work, of packs for: each slot, each bit, each
            prior, each check, and twice for each slot of the largest check.
        found: the marginals and messages; and for each frame its last change, its steps, and
            whether it is done. The last two must start at zero.
    """
    parts = len(room[0])
    for t in prange(parts):
        _decode((np.int64(t), parts), code, given, numbers, orders, room, found)


def _check_codewords(
    threads: int, code: Any, signs: Any, mean: Any, tie: float, is_sound: Any
) -> None:
    """`signs` has the shape (checks, frames). Of `code`, only the first two parts are needed."""
    for frame in range(len(is_sound)):
        is_sound[frame] = _is_codeword(code, signs, mean, frame, tie)


check_codewords = kernel(_check_codewords, parallel=False)
