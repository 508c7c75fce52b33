//! Advice on KTO's weights, for data in which one label is much more common than the other.

use crate::config::Settings;

/// The KTO paper's range for the desirable rows' total weight, over that of the undesirable rows.
const BALANCED: std::ops::RangeInclusive<f64> = 1.0..=4.0 / 3.0;

/// A warning if the weights leave the `[undesirable, desirable]` rows out of balance.
pub fn kto_advice(settings: &Settings, counts: &[u64]) -> Option<String> {
    let &[undesirable @ (1..), desirable @ (1..)] = counts else {
        return None;
    };
    let [good, bad] = [desirable, undesirable].map(|count| count as f64);
    let ratio = good * settings.desirable_weight / (bad * settings.undesirable_weight);
    // Weights that are rounded to two decimals, as the advice is, count as balanced.
    let is_balanced = [0.99, 1.01]
        .iter()
        .any(|it| BALANCED.contains(&(ratio * it)));
    let (key, weight) = match good < bad {
        true => ("desirable_weight", bad / good * settings.undesirable_weight),
        false => ("undesirable_weight", good / bad * settings.desirable_weight),
    };
    (!is_balanced && desirable != undesirable).then(|| {
        format!(
            "The data has {desirable} desirable and {undesirable} undesirable rows, so one label \
             outweighs the other: {key}={weight:.2} would balance them"
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_advice_names_a_weight_that_ends_it() {
        let mut settings = Settings::default();
        assert_eq!(kto_advice(&settings, &[100, 120]), None);
        let advice = kto_advice(&settings, &[30, 100]).unwrap();
        assert!(advice.contains(" undesirable_weight=3.33 "), "{advice}");
        let advice = kto_advice(&settings, &[100, 30]).unwrap();
        assert!(advice.contains(" desirable_weight=3.33 "), "{advice}");
        settings.desirable_weight = 3.33;
        assert_eq!(kto_advice(&settings, &[100, 30]), None);
    }
}
