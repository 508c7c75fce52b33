//! Scatters into, and gathers from, one layer's table within its stack.
//!
//! XLA would slice the layer out of the stack, update the slice and write it back. For a KV cache, that
//! copies the whole cache twice in each decode step. Addressing the stack itself leaves the slice unused.

use candle_core::DType;

use super::function::{HloFunction, Ssa, StateRow};

/// Reads a row of a stack of state that the program is about to replace. `index` is one of `indices`,
/// which name the row in each iteration of a loop.
pub fn read(f: &mut HloFunction, stack: Ssa, index: Ssa, indices: &[usize]) -> Ssa {
    let place = StateRow {
        read_from: stack,
        stack,
        index,
        indices: indices.to_vec(),
    };
    track(f, place)
}

/// The stack with that row replaced.
pub fn write(f: &mut HloFunction, stack: Ssa, index: Ssa, indices: &[usize], row: Ssa) -> Ssa {
    match f.state_rows.get(&row) {
        Some(place) if place.read_from == stack && place.indices == indices => place.stack,
        _ => f.with_row(stack, index, row),
    }
}

/// Runs `scatter` on a table and the indices of its rows, or on its stack and pairs of indices.
pub fn scatter(
    f: &mut HloFunction,
    [table, rows]: [Ssa; 2],
    scatter: impl FnOnce(&mut HloFunction, [Ssa; 2]) -> Ssa,
) -> Ssa {
    let Some(place) = f.state_rows.get(&table).cloned() else {
        return scatter(f, [table, rows]);
    };
    let operands = within_stack(f, &place, rows);
    let stack = scatter(f, operands);
    track(f, StateRow { stack, ..place })
}

/// The operands of a gather: those given, or the table's stack and pairs of indices if it was scattered into.
pub fn gathered_from(f: &mut HloFunction, [table, rows]: [Ssa; 2]) -> [Ssa; 2] {
    let place = f.state_rows.get(&table).cloned();
    let place = place.filter(|place| place.stack != place.read_from);
    place.map_or([table, rows], |place| within_stack(f, &place, rows))
}

fn track(f: &mut HloFunction, place: StateRow) -> Ssa {
    let row = f.row(place.stack, place.index);
    f.state_rows.insert(row, place);
    row
}

fn within_stack(f: &mut HloFunction, place: &StateRow, rows: Ssa) -> [Ssa; 2] {
    let column = [f.shape(rows).elements(), 1];
    let layer = f.convert(place.index, DType::U32);
    let pairs = [f.broadcast(layer, &column), f.reshape(rows, &column)];
    [place.stack, f.concat(&pairs, 1)]
}
