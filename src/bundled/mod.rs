//! The sample data sets and the column mappings that are embedded in the binary.

mod sentences;
mod shapes;

use ft_data::BundledData;

/// Everything in this module, in the form that `ft-data` reads.
pub(crate) const DATA: BundledData = BundledData {
    dataset: builtin_dataset,
    column_mappings: &[
        include_str!("../../datasets/dolly.yaml"),
        include_str!("../../datasets/gsm8k.yaml"),
        include_str!("../../datasets/vqav2-small.yaml"),
    ],
};

/// The JSON Lines text of one split of the bundled data set that `builtin:NAME` names.
pub fn builtin_dataset(name: &str, split: &str) -> Option<&'static str> {
    Some(match (name, split) {
        ("dates", "train") => include_str!("../../datasets/dates/train.jsonl"),
        ("dates", "test") => include_str!("../../datasets/dates/test.jsonl"),
        ("clinic", "train") => include_str!("../../datasets/clinic/train.jsonl"),
        ("replies", "train") => include_str!("../../datasets/replies/train.jsonl"),
        ("replies", "test") => include_str!("../../datasets/replies/test.jsonl"),
        ("tickets", "train") => include_str!("../../datasets/tickets/train.jsonl"),
        ("tickets", "test") => include_str!("../../datasets/tickets/test.jsonl"),
        ("sums", "train") => include_str!("../../datasets/sums/train.jsonl"),
        ("sums", "test") => include_str!("../../datasets/sums/test.jsonl"),
        ("shapes", "train") => &shapes::TRAIN,
        ("shapes", "test") => &shapes::TEST,
        ("sentences", "train") => &sentences::TRAIN,
        ("sentences", "test") => &sentences::TEST,
        _ => return None,
    })
}
