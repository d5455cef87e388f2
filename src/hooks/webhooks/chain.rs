//! Finds the fewest rules that lead from one version to another.

use std::collections::VecDeque;

use crate::hooks::config::Rule;

/// A version without a group stands for that version in any.
pub fn is_same(version: &str, other: &str) -> bool {
    let is_short_for = |short: &str, long: &str| long.split_once('/').is_some_and(|(_, it)| it == short);
    version == other || is_short_for(version, other) || is_short_for(other, version)
}

/// Returns the chain as positions in `rules`. Among equally short chains, the one that begins with the later rules
/// wins.
pub fn shortest<'a>(rules: impl Iterator<Item = &'a Rule>, from: &str, to: &str) -> Option<Vec<usize>> {
    let mut unused: Vec<_> = rules.enumerate().collect();
    unused.reverse();
    let mut reached = VecDeque::from([(from, Vec::new())]);
    while let Some((version, chain)) = reached.pop_front() {
        if is_same(version, to) {
            return Some(chain);
        }
        let onward = unused.extract_if(.., |(_, rule)| is_same(&rule.from_version, version));
        reached
            .extend(onward.map(|(position, rule)| (&*rule.to_version, [&chain[..], &[position]].concat())));
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_chain_is_the_shortest_and_always_the_same() {
        let cases: [(&str, Option<&[usize]>); 9] = [
            ("v1>v2 v2>v3", Some(&[0, 1])),
            ("v1>v2 v2>v4 v4>v3 v2>v3", Some(&[0, 3])),
            ("v1>v2 v2>v3 a.io/v1>a.io/v3", Some(&[2])),
            ("v1>v3 v1>v3", Some(&[1])),
            ("v1>v2 v2>v1 v2>v2 a.io/v2>v3", Some(&[0, 3])),
            ("v3>v1", None),
            ("v1>v2 v2beta1>v3", None),
            ("v1>b.io/v2 a.io/v2>v3", None),
            ("b.io/v1>v3", None),
        ];
        for (written, chain) in cases {
            let rules = written.split(' ').filter_map(|rule| rule.split_once('>'));
            let rules = Vec::from_iter(
                rules.map(|(from, to)| Rule { from_version: from.into(), to_version: to.into() }),
            );
            assert_eq!(shortest(rules.iter(), "a.io/v1", "a.io/v3").as_deref(), chain, "{written}");
        }
    }
}
