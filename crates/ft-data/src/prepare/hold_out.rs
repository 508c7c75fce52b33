//! Holds labelled rows out for evaluation, so that no prompt is in both splits.

use std::collections::HashSet;

use anyhow::Result;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::notes::{NotedRow, StoredRows};

/// Warns if rows of a test split have a prompt that is also trained on.
pub fn warn_of_shared_prompts(
    train: &[NotedRow],
    test: &[NotedRow],
    stored: StoredRows,
) -> Result<()> {
    let prompts = prompt_hashes(test, stored)?;
    let mut unseen = HashSet::<_>::from_iter(&prompts);
    for row in train.iter().take_while(|_| !test.is_empty()) {
        unseen.remove(&stored.note(row)?.prompt_hash);
    }
    let mut shared = (test.iter().zip(&prompts)).filter(|(_, prompt)| !unseen.contains(prompt));
    if let Some((first, _)) = shared.next() {
        log::warn!(
            "{} of {} evaluation rows have a prompt that is also trained on, which makes the \
             evaluation look better than it is; the first is {}",
            shared.count() + 1,
            test.len(),
            stored.origin(first)?
        );
    }
    Ok(())
}

fn prompt_hashes(rows: &[NotedRow], stored: StoredRows) -> Result<Vec<u64>> {
    (rows.iter().map(|row| Ok(stored.note(row)?.prompt_hash))).collect()
}

/// Removes about `count` of the `rows` and returns them, in their order. Rows with the same prompt
/// go together, and the rows at the indices `kept` stay.
pub fn hold_out(
    rows: &mut Vec<NotedRow>,
    count: u64,
    kept: &[usize],
    seed: u64,
    stored: StoredRows,
) -> Result<Vec<NotedRow>> {
    let draw = |key: u64| xxh3_64_with_seed(&key.to_le_bytes(), seed);
    let mut draws = Vec::from_iter(prompt_hashes(rows, stored)?.into_iter().map(draw));
    let mut chosen = choose(&draws, count as usize, kept);
    if chosen.is_empty() {
        log::warn!(
            "the rows have too few different prompts to keep those of the two splits apart, so the \
             evaluation shares prompts with training"
        );
        draws = (0..rows.len() as u64).map(draw).collect();
        chosen = choose(&draws, count as usize, kept);
    }
    let mut draws = draws.iter();
    let is_chosen = |_: &mut NotedRow| draws.next().is_some_and(|it| chosen.contains(it));
    let held_out = Vec::from_iter(rows.extract_if(.., is_chosen));
    if held_out.len() as u64 != count {
        log::info!(
            "{} rows are held out in the end, since rows that share a prompt stay together and \
             training keeps a row of each class",
            held_out.len()
        );
    }
    Ok(held_out)
}

/// The lowest `draws` whose rows fit within `count`. If none fits, it is the one with the fewest
/// rows, unless those are over half of all.
fn choose(draws: &[u64], count: usize, kept: &[usize]) -> HashSet<u64> {
    let kept: HashSet<u64> = kept.iter().map(|&row| draws[row]).collect();
    let mut sorted = Vec::from_iter(draws.iter().copied().filter(|it| !kept.contains(it)));
    sorted.sort_unstable();
    let groups = || sorted.chunk_by(|a, b| a == b);
    let (mut chosen, mut left) = (HashSet::new(), count);
    for group in groups() {
        if group.len() <= left {
            left -= group.len();
            chosen.insert(group[0]);
        }
    }
    if chosen.is_empty() {
        let smallest = groups().min_by_key(|group| group.len());
        chosen.extend(
            smallest
                .filter(|it| 2 * it.len() <= draws.len())
                .map(|it| it[0]),
        );
    }
    chosen
}
