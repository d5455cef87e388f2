//! The `--limit` flags: how many devices and how much storage each user may have, and for how long.
//!
//! For each thing that can be limited, a line for the user wins over those for their groups, and those win over a line
//! for everyone. Among groups the most generous wins, and otherwise the later line.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::record::User;
use super::syntax::{parse_count, parse_group};
use crate::base::error::Invalid;
use crate::base::text::clipped;
use crate::base::timestamp::{in_two_units, parse_duration};
use crate::kube::Size;

/// The longest time that a request may wait or hold.
pub const LONGEST_TIME: Duration = Duration::from_secs(365 * 24 * 3600);
const SHORTEST_TIME: Duration = Duration::from_millis(100);
const LONGEST_WARNING: Duration = Duration::from_secs(5 * 60);
const UNLIMITED: &str = "unlimited";
const FORM: &str = "write it like user=alice,device=example.com/gpu=2,storage=100Gi,time=8h";

/// How long before its time is up a grant is warned.
pub fn warning_before(time: Duration) -> Duration {
    (time / 10).min(LONGEST_WARNING)
}

#[derive(Clone, Debug, PartialEq)]
enum Who {
    /// A name or a number.
    User(String),
    /// `id` is unset if there was no such group when the flag was read.
    Group {
        name: String,
        id: Option<u32>,
    },
    Everyone,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Most<T> {
    Is(T),
    Unlimited,
}

/// One `--limit` flag.
#[derive(Clone, Debug, PartialEq)]
pub struct Limit {
    who: Who,
    /// By resource, DeviceClass or DRA driver.
    devices: BTreeMap<String, Most<usize>>,
    storage: Option<Most<Size>>,
    time: Option<Most<Duration>>,
}

#[derive(Clone, Debug, Default)]
pub struct Limits(pub Vec<Limit>);

impl Limits {
    /// Pairs of a name, as the flags have it, and the most devices of it that the user may hold.
    pub fn devices_of(&self, user: &User) -> Vec<(&String, usize)> {
        let most = |name| Some((name, self.most(user, |limit| limit.devices.get(name).copied())?));
        self.device_names().into_iter().filter_map(most).collect()
    }

    pub fn storage_of(&self, user: &User) -> Option<Size> {
        self.most(user, |limit| limit.storage)
    }

    pub fn time_of(&self, user: &User) -> Option<Duration> {
        self.most(user, |limit| limit.time)
    }

    /// What holds for this user, each as a flag would have it.
    pub fn describe(&self, user: &User) -> Vec<String> {
        let devices = self.devices_of(user).into_iter().map(|(name, most)| format!("device={name}={most}"));
        let storage = self.storage_of(user).map(|size| format!("storage={size}"));
        let time = self.time_of(user).map(|time| format!("time={}", in_two_units(time)));
        devices.chain(storage).chain(time).collect()
    }

    /// The names of the resources, classes and drivers whose devices are limited.
    pub fn device_names(&self) -> BTreeSet<&String> {
        self.0.iter().flat_map(|limit| limit.devices.keys()).collect()
    }

    /// A line for each user or group that this machine does not know. It may block on a directory service.
    pub fn unknown_names(&self) -> Vec<String> {
        let is_user = |name: &str| {
            name.parse::<u32>().is_ok() || nix::unistd::User::from_name(name).is_ok_and(|user| user.is_some())
        };
        let unknown = self.0.iter().filter_map(|limit| match &limit.who {
            Who::User(name) if !is_user(name) => Some(("user", name)),
            Who::Group { name, id: None } => Some(("group", name)),
            _ => None,
        });
        let describe = |(kind, name)| {
            format!(
                "--limit={kind}={name}: there is no such {kind}; correct the name or add the {kind}, and reload"
            )
        };
        unknown.map(describe).collect()
    }

    fn most<T: Ord>(&self, user: &User, of: impl Fn(&Limit) -> Option<Most<T>>) -> Option<T> {
        let is_user =
            |who: &Who| matches!(who, Who::User(it) if *it == user.name || it.parse() == Ok(user.uid));
        let is_group = |who: &Who| matches!(who, Who::Group { id: Some(id), .. } if user.groups.contains(id));
        let last =
            |applies: &dyn Fn(&Who) -> bool| self.0.iter().rev().filter(|it| applies(&it.who)).find_map(&of);
        let groups = self.0.iter().map(|limit| &limit.who).filter(|who| is_group(who));
        let of_groups = || groups.filter_map(|group| last(&|who| who == group)).max();
        match last(&is_user).or_else(of_groups).or_else(|| last(&|who| *who == Who::Everyone))? {
            Most::Is(most) => Some(most),
            Most::Unlimited => None,
        }
    }
}

/// Reads `user=NAME|group=NAME|everyone,device=RESOURCE=N,storage=SIZE,time=TIME`.
///
/// A user or group that is unknown is no error here. The daemon must start even if someone has left, or the directory
/// service is down.
pub fn parse_limit(text: &str) -> Result<Limit, Invalid> {
    let mut who = Vec::new();
    let mut limit = Limit { who: Who::Everyone, devices: BTreeMap::new(), storage: None, time: None };
    for item in text.split(',').map(str::trim).filter(|item| !item.is_empty()) {
        let pair = item.split_once('=').map(|(key, value)| (key.trim(), value.trim()));
        match pair.filter(|(_, value)| !value.is_empty()) {
            None if item == "everyone" => who.push(Who::Everyone),
            Some(("user", name)) => who.push(Who::User(name.to_owned())),
            Some(("group", name)) => {
                who.push(Who::Group { name: name.to_owned(), id: parse_group(name).ok() })
            }
            Some(("device", value)) => limit.devices.extend([parse_devices(value)?]),
            Some(("storage", value)) => limit.storage = Some(unless_unlimited(value, parse_storage)?),
            Some(("time", value)) => limit.time = Some(unless_unlimited(value, parse_time)?),
            _ => return Err(Invalid(format!("{:?} is no part of a limit; {FORM}", clipped(item)))),
        }
    }
    let Ok([who]) = <[Who; 1]>::try_from(who) else {
        return Err(Invalid(format!(
            "a limit has exactly one of user=NAME, group=NAME and everyone; {FORM}"
        )));
    };
    if limit.devices.is_empty() && limit.storage.is_none() && limit.time.is_none() {
        return Err(Invalid(format!("nothing is limited; {FORM}")));
    }
    Ok(Limit { who, ..limit })
}

/// Reads how long a grant may be held.
pub fn parse_time(text: &str) -> Result<Duration, Invalid> {
    let time = parse_duration(text.trim()).ok();
    time.filter(|time| (SHORTEST_TIME..=LONGEST_TIME).contains(time)).ok_or_else(|| {
        Invalid(format!("{:?} is not a time from 100ms to 365d; write it like 30m, 8h or 2d", clipped(text)))
    })
}

fn parse_storage(text: &str) -> Result<Size, Invalid> {
    text.parse().map_err(|error| Invalid(format!("storage={}: {error}", clipped(text))))
}

fn parse_devices(text: &str) -> Result<(String, Most<usize>), Invalid> {
    let no_count = || {
        Invalid(format!(
            "device={} needs a name, and then a whole number or {UNLIMITED}; {FORM}",
            clipped(text)
        ))
    };
    let (name, count) = text.split_once('=').ok_or_else(no_count)?;
    let count = unless_unlimited(count.trim(), |count| count.parse().map_err(|_| no_count()))?;
    Ok((parse_count(name)?.resource, count))
}

fn unless_unlimited<T>(text: &str, parse: impl Fn(&str) -> Result<T, Invalid>) -> Result<Most<T>, Invalid> {
    if text == UNLIMITED { Ok(Most::Unlimited) } else { parse(text).map(Most::Is) }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::base::testing::{gap, is_readable, mangled};

    #[test]
    fn the_most_specific_line_wins_for_each_thing() {
        let alice = User { uid: 7, name: "alice".to_owned(), groups: vec![5001, 5002] };
        let cases = [
            ("", ""),
            ("user=bob,device=a/b=1 group=5003,time=1h", ""),
            ("everyone,device=a/b=2,storage=1Ki,time=1h", "a/b=2 1024B 3600s"),
            (
                "user=alice,device=a/b=1 group=5001,device=a/b=4,time=2h everyone,time=1h,device=c=0",
                "a/b=1 c=0 7200s",
            ),
            ("user=7,time=3s user=alice,time=2s", "2s"),
            ("group=5001,device=a/b=4 group=5002,device=a/b=2", "a/b=4"),
            ("group=5001,device=a/b=4 group=5001,device=a/b=2", "a/b=2"),
            ("everyone,device=a/b=1,time=1h group=5002,device=a/b=unlimited", "3600s"),
            ("everyone,time=1h,storage=1 user=alice,time=unlimited,storage=unlimited", ""),
        ];
        for (flags, expected) in cases {
            let limits = Limits(flags.split_whitespace().map(|flag| parse_limit(flag).unwrap()).collect());
            let devices = limits.devices_of(&alice).into_iter().map(|(name, most)| format!("{name}={most}"));
            let storage = limits.storage_of(&alice).map(|size| format!("{}B", size.bytes()));
            let time = limits.time_of(&alice).map(|time| format!("{time:?}"));
            assert_eq!(Vec::from_iter(devices.chain(storage).chain(time)).join(" "), expected, "{flags}");
        }
    }

    #[test]
    fn a_mistake_is_named() {
        let cases = [
            ("device=a/b=1", "exactly one of"),
            ("everyone,user=alice,time=1h", "exactly one of"),
            ("user=alice", "nothing is limited"),
            ("user=,time=1h", "no part of a limit"),
            ("everyone,devices=a/b=1", "no part of a limit"),
            ("everyone,device=a/b", "whole number"),
            ("everyone,device=a/b=-1", "whole number"),
            ("everyone,device=A=1", "no resource name"),
            ("everyone,time=8", "write it like 30m"),
            ("everyone,time=0s", "from 100ms"),
            ("everyone,storage=1GB", "storage=1GB"),
        ];
        for (text, expected) in cases {
            let error = parse_limit(text).unwrap_err().0;
            assert!(error.contains(expected), "{text}: {error}");
        }
    }

    proptest! {
        #![proptest_config(crate::base::testing::seeded(300))]

        #[test]
        fn spaces_and_order_change_nothing(gap in gap(), turn in 0..4usize) {
            let mut items = ["user=alice", "device=a/b=2", "storage=1Gi", "time=8h"];
            let clean = parse_limit(&items.join(",")).unwrap();
            items.rotate_left(turn);
            let messy = items.join(",").replace(',', &format!("{gap},{gap}")).replace('=', &format!("{gap}={gap}"));
            prop_assert_eq!(parse_limit(&format!("{gap}{messy},")).unwrap(), clean);
        }

        #[test]
        fn a_mangled_line_is_refused_readably(text in mangled("user=alice,device=a.com/gpu=2,storage=1Gi,time=8h")) {
            let result = parse_limit(&String::from_utf8_lossy(&text));
            prop_assert!(result.err().is_none_or(|error| is_readable(&error.0)));
        }
    }
}
