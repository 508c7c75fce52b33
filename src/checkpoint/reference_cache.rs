//! The file in which full fine-tuning keeps its reference model's log-probabilities, so that a
//! resumed run need not compute them again. A file that is missing, damaged or stale is ignored.

use std::collections::HashMap;

use xxhash_rust::xxh3::xxh3_64_with_seed;

/// The file's name in the run's folder.
pub const FILE: &str = "reference_log_probs.cache";

/// The bytes of an entry: an example's id and its log-probability, both little-endian.
const ENTRY: usize = 12;

/// The entries in the order of their ids, and then their hash. `key` seeds the hash, and must differ
/// for any other model or data.
pub fn encode(log_probs: &HashMap<u64, f32>, key: u64) -> Vec<u8> {
    let mut entries = Vec::from_iter(log_probs);
    entries.sort_by_key(|&(id, _)| id);
    let mut bytes = Vec::with_capacity(entries.len() * ENTRY + 8);
    for (id, log_prob) in entries {
        bytes.extend(id.to_le_bytes());
        bytes.extend(log_prob.to_le_bytes());
    }
    bytes.extend(xxh3_64_with_seed(&bytes, key).to_le_bytes());
    bytes
}

/// The entries, if [`encode`] wrote these very bytes with this `key`.
pub fn decode(bytes: &[u8], key: u64) -> Option<Vec<(u64, f32)>> {
    let (entries, hash) = bytes.split_last_chunk()?;
    let entry = |entry: &[u8]| {
        let (id, log_prob) = (entry.first_chunk()?, entry.last_chunk()?);
        Some((u64::from_le_bytes(*id), f32::from_le_bytes(*log_prob)))
    };
    (xxh3_64_with_seed(entries, key) == u64::from_le_bytes(*hash))
        .then(|| entries.chunks(ENTRY).map(entry).collect())?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_intact_file_with_the_same_key_is_read() {
        let entries = vec![(3, -1.5), (1 << 63, -2e3)];
        let bytes = encode(&entries.iter().copied().collect(), 7);
        assert_eq!(decode(&bytes, 7), Some(entries));
        assert_eq!(decode(&bytes, 8), None);
        for at in 0..bytes.len() {
            let mut changed = bytes.clone();
            changed[at] ^= 1;
            assert_eq!(decode(&changed, 7).or(decode(&bytes[..at], 7)), None);
        }
    }
}
