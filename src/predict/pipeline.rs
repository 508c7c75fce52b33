//! Keeps the engine supplied with rows, and hands on their answers in the rows' order.

use std::collections::{HashMap, VecDeque};
use std::sync::mpsc;
use std::thread;

use anyhow::{Context, Error, Result};

use super::input::{InputRow, ReadRow};
use crate::config::Settings;
use crate::generate::{Completion, Generator, Request, RequestId};
use ft_data::source::{Origin, Row};

/// For each sequence that can run, the most rows that are held: running, queued, or finished and behind
/// a slower row.
const ROWS_PER_SEQUENCE: usize = 32;
/// The most bytes of cells and pixels in the rows that are held, or an eighth of `max_memory` if less.
const HELD_BYTES: usize = 1 << 30;
/// How many rows are made ready while the engine works, without images and with them.
const ROWS_AHEAD: [usize; 2] = [256, 4];

/// A row, with the results of its requests or the reason that it has none.
pub(super) type Finished = (InputRow, Result<Vec<Completion>>);

/// A row that has been read and not yet handed on.
struct HeldRow {
    row: InputRow,
    results: Result<Vec<Completion>>,
    bytes: usize,
}

/// The rows that are held, in order.
#[derive(Default)]
struct Window {
    rows: VecDeque<HeldRow>,
    /// For each unfinished request, its row's number and its place among the row's requests.
    requests: HashMap<RequestId, (u64, usize)>,
    bytes: usize,
}

/// Runs the requests that `ask` makes for each row, on a thread of its own. `take` gets the rows that
/// each step finishes, in order. Without `skip_bad_rows`, no row is read after one that is bad.
pub(super) fn run(
    generator: &mut Generator,
    rows: impl Iterator<Item = Result<ReadRow>> + Send,
    ask: impl Fn(&InputRow, Row) -> Result<Vec<Request>> + Send,
    settings: &Settings,
    mut take: impl FnMut(Vec<Finished>) -> Result<()>,
) -> Result<()> {
    let reads_images = matches!(generator.models()[0].tokenizer.processor(), Ok(Some(_)));
    let (sequences, skips) = (generator.max_num_seqs(), settings.data.skip_bad_rows);
    let share = settings.max_memory.map(|it| (it.0 as usize).div_ceil(8));
    let held_bytes = share.unwrap_or(usize::MAX).clamp(1, HELD_BYTES);
    thread::scope(|scope| {
        let (send, ready) = mpsc::sync_channel(ROWS_AHEAD[usize::from(reads_images)]);
        scope.spawn(move || {
            let asked = rows.map(|read| {
                let (row, parsed) = read?;
                let requests = parsed.map(|parsed| (parsed.origin.clone(), ask(&row, parsed)));
                anyhow::Ok((row, requests))
            });
            asked.map_while(|row| send.send(row).ok()).count()
        });
        // Waiting for each row makes the batches, and so the rounding, the same in every run.
        let (mut ready, mut window) = (Some(ready.into_iter()), Window::default());
        while ready.is_some() || !window.rows.is_empty() {
            while let Some(rows) = &mut ready
                && generator.pending() < 2 * sequences
                && window.rows.len() < ROWS_PER_SEQUENCE * sequences
                && window.bytes < held_bytes
            {
                let is_good = (rows.next().transpose()?)
                    .map(|(row, requests)| window.submit(generator, row, requests));
                if is_good.is_none_or(|is_good| !is_good && !skips) {
                    ready = None;
                }
            }
            if generator.pending() > 0 {
                window.extend(generator.step()?)?;
            }
            take(window.finished())?;
        }
        Ok(())
    })
}

impl Window {
    /// Holds a row and queues its requests. Returns whether the row is good.
    fn submit(
        &mut self,
        generator: &mut Generator,
        row: InputRow,
        requests: Result<(Origin, Result<Vec<Request>>)>,
    ) -> bool {
        let mut bytes = row.cells.iter().map(|(_, cell)| 2 * cell.json.len()).sum();
        let mut ids = Vec::new();
        let submitted = requests.and_then(|(origin, requests)| {
            let submitted = requests.and_then(|requests| {
                // A row's requests share their images.
                let images = requests.iter().take(1).flat_map(|it| &it.prompt.images);
                bytes += images.map(|it| size_of_val(&*it.pixels)).sum::<usize>();
                (requests.into_iter())
                    .try_for_each(|it| generator.submit(it).map(|id| ids.push(id)))
            });
            submitted.map_err(|error: Error| error.context(origin))
        });
        let is_good = submitted.is_ok();
        for (place, &id) in ids.iter().enumerate() {
            match is_good {
                true => drop(self.requests.insert(id, (row.number, place))),
                false => generator.cancel(id),
            }
        }
        let results = submitted.map(|()| vec![Completion::default(); ids.len()]);
        self.bytes += bytes;
        self.rows.push_back(HeldRow {
            row,
            results,
            bytes,
        });
        is_good
    }

    fn extend(&mut self, parts: Vec<(RequestId, Result<Completion>)>) -> Result<()> {
        for (id, part) in parts {
            let (number, place) = self.requests[&id];
            let part = part.with_context(|| format!("cannot answer row {}", number + 1))?;
            if part.finish.is_some() {
                self.requests.remove(&id);
            }
            let index = (number - self.rows[0].row.number) as usize;
            if let Ok(results) = &mut self.rows[index].results {
                results[place].extend(part);
            }
        }
        Ok(())
    }

    /// Takes the finished rows that no unfinished one precedes.
    fn finished(&mut self) -> Vec<Finished> {
        let is_finished = |held: &mut HeldRow| {
            (held.results.iter().flatten()).all(|result| result.finish.is_some())
        };
        let mut finished = Vec::new();
        while let Some(held) = self.rows.pop_front_if(is_finished) {
            self.bytes -= held.bytes;
            finished.push((held.row, held.results));
        }
        finished
    }
}
