//! How much later a container starts if it asks for a device, than one that is given a fixed device. Run it as root,
//! after `packaging/dev test-system` has made the packages and the guests.
//!
//! Each figure runs from the start of the engine's command to the container's first output. The two take turns.

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../system/guest.rs"]
mod guest;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../system/engines/machine.rs"]
mod machine;
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
#[path = "../integration/support/mod.rs"]
mod support;

use std::process::ExitCode;

use machine::{Engine, IMAGE, Machine, REQUEST};
use support::*;

const ROUNDS: usize = 100;
const MOST_PERCENT_LATER: f64 = 5.0;

fn main() -> ExitCode {
    println!(
        "{:<40}{:>10}{:>10}{:>10}",
        format!("Milliseconds, median of {ROUNDS} rounds"),
        "fixed",
        "asked",
        "later"
    );
    let mut is_within_limit = true;
    for (name, engine) in [("Docker", Engine::Docker), ("Podman", Engine::Podman)] {
        let machine = Machine::new(engine);
        for (network, flag) in [("its default network", ""), ("no network", "--network=none")] {
            let times = machine.run(&format!(
                "start() {{ printf '%s ' $EPOCHREALTIME; engine run --rm {flag} \"$@\" {IMAGE} echo | {{ read; printf '%s ' $EPOCHREALTIME; cat; }}; }}
                set -o pipefail
                for round in $(seq {ROUNDS}); do
                    start --device=/dev/gpu0; start --runtime=nodeplug --annotation={REQUEST}; echo
                done"
            ));
            let [fixed, asked] = [0, 2].map(|column| {
                let seconds = |round: &[&str], column: usize| round[column].parse::<f64>().unwrap();
                median(
                    words(&times)
                        .iter()
                        .map(|it| (seconds(it, column + 1) - seconds(it, column)) * 1e3)
                        .collect(),
                )
            });
            let later = (asked / fixed - 1.0) * 100.0;
            println!(
                "{:<40}{fixed:>10.1}{asked:>10.1}{later:>9.1}%  (at most {MOST_PERCENT_LATER})",
                format!("{name}, {network}")
            );
            is_within_limit &= later <= MOST_PERCENT_LATER;
        }
    }
    ExitCode::from(u8::from(!is_within_limit))
}
