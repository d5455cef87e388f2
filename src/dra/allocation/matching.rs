//! Assigns devices to demands by bipartite matching, so that all demands are met whenever that is possible.

use std::collections::BTreeSet;

use super::demand::Demand;

/// Returns the devices for each demand. The error has the indices of demands that together need more devices than
/// suit them.
pub fn share_out(demands: &[Demand], devices: usize) -> Result<Vec<Vec<usize>>, BTreeSet<usize>> {
    let mut owners = vec![None; devices];
    for (index, demand) in demands.iter().enumerate() {
        for _ in 0..demand.count {
            let mut asked = BTreeSet::new();
            if !take_one_more(demands, index, &mut owners, &mut asked) {
                return Err(asked);
            }
        }
    }
    let share = |(index, demand): (_, &Demand)| {
        demand.candidates.iter().copied().filter(|device| owners[*device] == Some(index)).collect()
    };
    Ok(demands.iter().enumerate().map(share).collect())
}

/// Gives the demand `taker` a spare device, or else a device whose owner can get a replacement. `asked` has the
/// demands that this search has visited, so that none is visited twice.
fn take_one_more(
    demands: &[Demand],
    taker: usize,
    owners: &mut [Option<usize>],
    asked: &mut BTreeSet<usize>,
) -> bool {
    if !asked.insert(taker) {
        return false;
    }
    let candidates = || demands[taker].candidates.iter().copied();
    let found = candidates().find(|device| owners[*device].is_none()).or_else(|| {
        candidates()
            .find(|device| owners[*device].is_some_and(|it| take_one_more(demands, it, owners, asked)))
    });
    let Some(device) = found else { return false };
    owners[device] = Some(taker);
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Tries every way to fill `slots`, each of which lists its candidates.
    fn can_be_filled(slots: &[&[usize]], taken: u32) -> bool {
        let Some((first, rest)) = slots.split_first() else { return true };
        first.iter().any(|device| taken & 1 << device == 0 && can_be_filled(rest, taken | 1 << device))
    }

    #[test]
    fn it_agrees_with_brute_force() {
        let mut served = 0;
        for seed in 0..3000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let devices = random.usize(1..=8);
            let demands: Vec<_> = (0..random.usize(1..=5))
                .map(|_| Demand {
                    count: random.usize(1..=2),
                    candidates: (0..devices).filter(|_| random.u8(..5) < 3).collect(),
                    unusable: Vec::new(),
                })
                .collect();
            let slots: Vec<_> = demands.iter().flat_map(|it| vec![&*it.candidates; it.count]).collect();
            let shares = share_out(&demands, devices);
            assert_eq!(shares.is_ok(), can_be_filled(&slots, 0), "seed {seed}");
            match shares {
                Ok(shares) => {
                    served += 1;
                    assert_eq!(shares.iter().flatten().collect::<BTreeSet<_>>().len(), slots.len());
                    for (share, demand) in shares.iter().zip(&demands) {
                        assert_eq!(share.len(), demand.count, "seed {seed}");
                        assert!(share.iter().all(|it| demand.candidates.contains(it)), "seed {seed}");
                    }
                }
                Err(competing) => {
                    let suiting: BTreeSet<_> =
                        competing.iter().flat_map(|it| &demands[*it].candidates).collect();
                    let needed: usize = competing.iter().map(|it| demands[*it].count).sum();
                    assert!(needed > suiting.len(), "seed {seed}");
                }
            }
        }
        assert!((500..2500).contains(&served), "both outcomes must be common, and {served} were served");
    }
}
