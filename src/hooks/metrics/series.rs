//! The series that hooks have written. No I/O is done here.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::mem::discriminant;

use prometheus::proto::{self, LabelPair, Metric, MetricFamily, MetricType};

use super::operations::{Action, HOOK_LABEL, Labels, Operation, Operations, Sample};
use crate::base::error::Invalid;
use crate::base::text::listed;

const MAX_SERIES_OF_A_HOOK: usize = 10_000;
const HISTOGRAM_ENDINGS: [&str; 3] = ["_bucket", "_sum", "_count"];

#[derive(Default)]
pub struct Series(BTreeMap<String, Family>);

struct Family {
    /// The action of the family's first sample, which sets its type and buckets.
    action: Action,
    members: BTreeMap<Labels, Member>,
}

#[derive(Default)]
struct Member {
    group: Option<String>,
    /// For a histogram, this is the sum of the samples.
    value: f64,
    count: u64,
    /// The samples up to each bound.
    buckets: Vec<u64>,
}

impl Series {
    /// Applies one run's operations, or none of them. It returns a warning about any that it has skipped.
    pub fn apply(
        &mut self,
        hook: &str,
        Operations { list, unknown }: Operations,
    ) -> Result<Option<String>, Invalid> {
        let mut skipped = Vec::new();
        if unknown > 0 {
            skipped.push(format!("{unknown} with no known action"));
        }
        // For each group in the batch, the position of its last `expire`, which voids the operations before it.
        let mut groups: HashMap<String, Option<usize>> = HashMap::new();
        for (position, Operation { group, sample }) in list.iter().enumerate() {
            let expiry = groups.entry(group.as_deref().unwrap_or(hook).to_owned()).or_default();
            if sample.is_none() {
                *expiry = Some(position);
            }
        }
        let samples = list.into_iter().enumerate().filter_map(|(position, Operation { group, sample })| {
            let mut sample = sample.filter(|_| groups[group.as_deref().unwrap_or(hook)] < Some(position))?;
            sample.labels.insert(HOOK_LABEL.to_owned(), hook.to_owned());
            Some((group, sample))
        });
        let samples: Vec<_> = samples.collect();
        let written: HashSet<_> = samples.iter().map(|(_, it)| (it.name.as_str(), &it.labels)).collect();
        let survives = |name: &str, action: &Action, labels: &Labels, member: &Member| {
            match groups.get(member.group.as_ref().unwrap_or(&labels[HOOK_LABEL])) {
                None => true,
                Some(Some(_expiry)) => false,
                // A run counts only what has happened in it, so a counter or histogram with no group survives the
                // runs that leave it out.
                Some(None) => {
                    written.contains(&(name, labels)) || (member.group.is_none() && *action != Action::Set)
                }
            }
        };

        if !groups.is_empty() {
            let kept = self.members().filter(|&(name, action, labels, member)| {
                labels[HOOK_LABEL] == hook
                    && !written.contains(&(name, labels))
                    && survives(name, action, labels, member)
            });
            if kept.count() + written.len() > MAX_SERIES_OF_A_HOOK {
                return Err(Invalid(format!(
                    "it would have more than {MAX_SERIES_OF_A_HOOK} metric series; use fewer label values, or expire some"
                )));
            }
            self.retain(survives);
        }
        for (group, sample) in samples {
            if let Err(Invalid(reason)) = self.record(group, sample) {
                skipped.push(reason);
            }
        }
        skipped.dedup();
        Ok((!skipped.is_empty())
            .then(|| format!("these metric operations were skipped: {}", listed(skipped))))
    }

    pub fn forget(&mut self, hook: &str) {
        self.retain(|_, _, labels, _| labels[HOOK_LABEL] != hook);
    }

    pub fn gather(&self) -> Vec<MetricFamily> {
        self.0.iter().map(|(name, family)| family.gather(name)).collect()
    }

    fn members(&self) -> impl Iterator<Item = (&str, &Action, &Labels, &Member)> {
        self.0.iter().flat_map(|(name, Family { action, members })| {
            members.iter().map(move |(labels, member)| (name.as_str(), action, labels, member))
        })
    }

    fn retain(&mut self, keeps: impl Fn(&str, &Action, &Labels, &Member) -> bool) {
        self.0.retain(|name, Family { action, members }| {
            members.retain(|labels, member| keeps(name, action, labels, member));
            !members.is_empty()
        });
    }

    fn record(
        &mut self,
        group: Option<String>,
        Sample { name, labels, action, value }: Sample,
    ) -> Result<(), Invalid> {
        if self.clashes(&name, &action) {
            return Err(Invalid(format!("{name}, whose name a metric of another type has")));
        }
        let family = self.0.entry(name).or_insert(Family { action, members: BTreeMap::new() });
        let member = family.members.entry(labels).or_default();
        member.value = if family.action == Action::Set { value } else { member.value + value };
        member.group = group;
        member.count += 1;
        if let Action::Observe { buckets } = &family.action {
            member.buckets.resize(buckets.len(), 0);
            for (count, bound) in member.buckets.iter_mut().zip(buckets) {
                if value <= *bound {
                    *count += 1;
                }
            }
        }
        Ok(())
    }

    /// Whether the name is taken by a family of another type, or collides with the series of a histogram. Such a
    /// clash would make the whole page of metrics invalid.
    fn clashes(&self, name: &str, action: &Action) -> bool {
        let is_histogram = |action: &Action| matches!(action, Action::Observe { .. });
        if let Some(family) = self.0.get(name) {
            return discriminant(&family.action) != discriminant(action);
        }
        HISTOGRAM_ENDINGS.iter().any(|ending| {
            let stem = name.strip_suffix(ending).and_then(|stem| self.0.get(stem));
            stem.is_some_and(|family| is_histogram(&family.action))
                || (is_histogram(action) && self.0.contains_key(&format!("{name}{ending}")))
        })
    }
}

impl Family {
    fn gather(&self, name: &str) -> MetricFamily {
        let mut family = MetricFamily::default();
        family.set_name(name.to_owned());
        family.set_help("Written by a hook.".to_owned());
        family.set_field_type(match self.action {
            Action::Add => MetricType::COUNTER,
            Action::Set => MetricType::GAUGE,
            Action::Observe { .. } => MetricType::HISTOGRAM,
        });
        family.set_metric(
            self.members.iter().map(|(labels, member)| member.gather(labels, &self.action)).collect(),
        );
        family
    }
}

impl Member {
    fn gather(&self, labels: &Labels, action: &Action) -> Metric {
        let pairs = labels.iter().map(|(name, value)| {
            let mut pair = LabelPair::default();
            pair.set_name(name.clone());
            pair.set_value(value.clone());
            pair
        });
        let mut metric = Metric::from_label(pairs.collect());
        match action {
            Action::Add => {
                let mut counter = proto::Counter::default();
                counter.set_value(self.value);
                metric.set_counter(counter);
            }
            Action::Set => {
                let mut gauge = proto::Gauge::default();
                gauge.set_value(self.value);
                metric.set_gauge(gauge);
            }
            Action::Observe { buckets } => {
                let buckets = buckets.iter().zip(&self.buckets).map(|(bound, count)| {
                    let mut bucket = proto::Bucket::default();
                    bucket.set_upper_bound(*bound);
                    bucket.set_cumulative_count(*count);
                    bucket
                });
                let mut histogram = proto::Histogram::default();
                histogram.set_sample_sum(self.value);
                histogram.set_sample_count(self.count);
                histogram.set_bucket(buckets.collect());
                metric.set_histogram(histogram);
            }
        }
        metric
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::hooks::metrics::parse_operations;

    /// A run is a hook, a colon and operations such as `add a 1 GROUP` or `expire GROUP`, with commas.
    fn apply(series: &mut Series, run: &str) -> Result<Option<String>, Invalid> {
        let (hook, operations) = run.split_once(':').unwrap();
        let text = operations.split_terminator(',').map(|operation| {
            let words: Vec<_> = operation.split_whitespace().collect();
            let (value, group) = (words.get(2).map(|it| it.parse::<f64>().unwrap()), words.get(if words.len() > 2 { 3 } else { 1 }));
            json!({"action": words[0], "name": words.get(1), "value": value, "group": group, "buckets": [1, 5]}).to_string()
        });
        series.apply(hook, parse_operations(text.collect::<String>().as_bytes()).unwrap())
    }

    fn state(series: &Series) -> String {
        let members = series
            .members()
            .map(|(name, _, labels, it)| format!("{name}@{}={}", labels[HOOK_LABEL], it.value));
        members.collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn histories_of_runs() {
        let cases: &[(&str, &[&str], &str)] = &[
            ("counters accumulate", &["x: add a 1, add a 0.5", "x: add a 1"], "a@x=2.5"),
            (
                "in a group too",
                &["x: add a 1 g, observe h 2 g", "x: add a 1 g, observe h 3 g"],
                "a@x=2 h@x=5",
            ),
            (
                "with no group, gauges are replaced",
                &["x: add a 1, set b 1, observe h 1", "x: set c 2"],
                "a@x=1 c@x=2 h@x=1",
            ),
            (
                "a group is replaced",
                &["x: add a 1 g, set b 1 g, set c 1 other", "x: set b 7 g"],
                "b@x=7 c@x=1",
            ),
            ("an empty file changes nothing", &["x: set a 1, set b 1 g", "x:"], "a@x=1 b@x=1"),
            ("expire is in order", &["x: add a 1 g", "x: set b 1 g, expire g, add a 5 g"], "a@x=5"),
            (
                "expire alone is of the hook's own",
                &["x: add a 1, add b 1 g", "y: add a 1", "x: expire"],
                "a@y=1 b@x=1",
            ),
            ("hooks share groups", &["x: set a 1 g", "y: set a 2 g"], "a@y=2"),
            ("a series may change its group", &["x: add a 1 g", "x: add a 1 other", "x: expire g"], "a@x=2"),
            ("an expired name may change its type", &["x: add a 1", "x: expire, set a 3, set a 4"], "a@x=4"),
        ];
        for (name, runs, expected) in cases {
            let mut series = Series::default();
            runs.iter().for_each(|run| assert_eq!(apply(&mut series, run), Ok(None), "{name}"));
            assert_eq!(state(&series), *expected, "{name}");
        }
    }

    #[test]
    fn a_name_of_another_type_is_skipped_and_too_many_series_change_nothing() {
        let mut series = Series::default();
        apply(&mut series, "x: add a 1, observe h 1, set g_sum 1").unwrap();
        let warning = apply(&mut series, "y: set a 5, set h_count 1, observe g 1, times a 2, add a 3")
            .unwrap()
            .unwrap();
        assert!(
            ["1 with no known", " a, ", " h_count, ", " g, "].iter().all(|it| warning.contains(it)),
            "{warning}"
        );
        let before = "a@x=1 a@y=3 g_sum@x=1 h@x=1";
        assert_eq!(state(&series), before);

        let flood =
            |hook| (0..MAX_SERIES_OF_A_HOOK).fold(format!("{hook}:"), |run, n| run + &format!("set m{n} 1,"));
        assert!(apply(&mut series, &flood("x")).unwrap_err().0.contains("more than 10000 metric series"));
        assert_eq!(state(&series), before);
        assert_eq!(apply(&mut series, &flood("z")), Ok(None));
        series.forget("z");
        assert_eq!(state(&series), before);
    }
}
