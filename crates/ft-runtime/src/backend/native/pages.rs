//! Asks Linux for huge pages. Decoding streams the weights and the KV cache from memory, and with small
//! pages it waits for the TLB. No result depends on the advice, so errors are ignored.
#![allow(unsafe_code)]

use std::{collections::BTreeMap, ops::Range};

const HUGE_PAGE: usize = 2 << 20;

/// The values of `madvise`'s argument.
#[derive(Clone, Copy)]
enum Advice {
    DontNeed = 4,
    HugePage = 14,
    /// Linux 6.1 and later have it.
    Collapse = 25,
}

/// Asks that these addresses get huge pages when they are first written.
pub fn prefer_huge(addresses: Range<usize>) {
    advise(whole_pages(addresses), Advice::HugePage);
}

/// Returns the pages of a live buffer to the system, after which they read as zeros.
pub fn discard(addresses: Range<usize>) {
    advise(whole_pages(addresses), Advice::DontNeed);
}

fn whole_pages(addresses: Range<usize>) -> Range<usize> {
    addresses.start.div_ceil(HUGE_PAGE)..addresses.end / HUGE_PAGE
}

/// Moves buffers that are already written into huge pages, at the same addresses. A small model's weights
/// are each smaller than a huge page, so they cannot ask for one as they load.
pub fn make_huge(buffers: impl Iterator<Item = Range<usize>>) {
    for page in mostly_filled(buffers) {
        advise(page..page + 1, Advice::Collapse);
    }
}

/// The huge pages that these buffers mostly fill. Any other would commit much memory that is not in use.
fn mostly_filled(buffers: impl Iterator<Item = Range<usize>>) -> impl Iterator<Item = usize> {
    let mut filled = BTreeMap::<usize, usize>::new();
    for Range { start, end } in buffers {
        for page in start / HUGE_PAGE..end.div_ceil(HUGE_PAGE) {
            *filled.entry(page).or_default() +=
                end.min((page + 1) * HUGE_PAGE) - start.max(page * HUGE_PAGE);
        }
    }
    (filled.into_iter()).filter_map(|(page, bytes)| (bytes > HUGE_PAGE / 2).then_some(page))
}

#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
fn advise(pages: Range<usize>, advice: Advice) {
    #[cfg(target_os = "linux")]
    if !pages.is_empty() {
        let start = std::ptr::without_provenance_mut(pages.start * HUGE_PAGE);
        // SAFETY: advice about page sizes leaves memory's contents alone, and `DontNeed` zeroes only
        // the numbers of a buffer that is being released. Linux checks the range.
        unsafe { libc::madvise(start, pages.len() * HUGE_PAGE, advice as libc::c_int) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_buffers_share_a_huge_page_and_a_sparse_page_is_left_alone() {
        let eighths = [8..11, 11..14, 23..33, 40..43];
        let buffers = eighths.map(|it| it.start * HUGE_PAGE / 8..it.end * HUGE_PAGE / 8);
        assert_eq!(Vec::from_iter(mostly_filled(buffers.into_iter())), [1, 3]);
    }
}
