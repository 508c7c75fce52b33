//! Runs that are killed or signalled.

use std::fs;
use std::time::Instant;

use rand::{Rng, SeedableRng};

use super::{Running, WEIGHTS, assert_same, checkpoints, command, sandbox, signal, train};
use crate::support::{Metrics, column};

#[test]
fn a_run_killed_at_random_moments_ends_bit_for_bit_with_each_step_once() {
    let wanted = std::env::var("FT_TEST_KILLS").map_or(8, |kills| kills.parse().unwrap());
    let settings =
        "save_steps=2 save_total_limit=2 eval_strategy=steps eval_steps=5 test_split_size=2";
    let (sandbox, began) = (sandbox(), Instant::now());
    train(&sandbox, "whole", settings).succeeds();
    let (whole, mut random) = (began.elapsed(), rand_chacha::ChaCha8Rng::seed_from_u64(5));

    let (mut kills, mut resumed) = (0, 0);
    for number in 0.. {
        let output = format!("run{number}");
        while kills < wanted || resumed == 0 {
            let had_checkpoint =
                sandbox.path(&output).exists() && !checkpoints(&sandbox.path(&output)).is_empty();
            let mut running = Running::start(&mut command(&sandbox, &output, settings));
            std::thread::sleep(whole.mul_f64(random.random_range(0.0..0.8)));
            running.0.kill().unwrap();
            match running.0.wait().unwrap().code() {
                Some(0) => break,
                Some(code) if cfg!(unix) => {
                    panic!("a start failed with {code} after {kills} kills")
                }
                _ => (kills, resumed) = (kills + 1, resumed + usize::from(had_checkpoint)),
            }
        }
        train(&sandbox, &output, settings).succeeds();
        assert_same(&sandbox, &output, "whole");
        assert_eq!(checkpoints(&sandbox.path(&output)), [22, 24]);
        if kills >= wanted && resumed > 0 {
            break;
        }
    }
    let steps = column(&Metrics::read(sandbox.path("whole")).train, "step");
    assert_eq!(steps, Vec::from_iter((1..=24).map(f64::from)));
}

#[test]
#[cfg(unix)]
fn a_signal_finishes_the_step_and_saves_while_a_second_process_is_refused() {
    let sandbox = sandbox();
    let endless =
        "lr_scheduler_type=constant max_steps=1000000 save_strategy=no save_only_model=true";
    let mut reached = 0;
    for (name, status) in [("TERM", 143), ("INT", 130)] {
        let mut running = Running::start(&mut command(&sandbox, "run", endless));
        let logged = || {
            fs::read_to_string(sandbox.path("run/metrics.jsonl"))
                .map_or(0, |text| text.lines().count())
        };
        running.until(|| logged() > reached + 2);
        train(&sandbox, "run", endless).fails_with(&["another run is using it"]);
        signal(running.0.id(), name);
        assert_eq!(running.0.wait().unwrap().code(), Some(status));
        reached = logged();
        assert_eq!(checkpoints(&sandbox.path("run")).last(), Some(&reached));
        assert!(!sandbox.path("run").join(WEIGHTS).exists());
    }
    train(&sandbox, "whole", &format!("{endless} max_steps={reached}")).succeeds();
    assert_same(&sandbox, &format!("run/checkpoint-{reached}"), "whole");
}
