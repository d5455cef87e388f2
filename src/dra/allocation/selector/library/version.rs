//! Semantic versions, which are the values of a device's `version` attributes.

use std::str::FromStr;

use cel::common::types::{CelBool, CelInt, CelString};
use cel::{DeclarationError, Env, ExecutionError, add_member_overload, add_overload};

use crate::base::error::Invalid;
use crate::base::text::clipped;

/// It has no build metadata, because comparisons ignore that.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Semver(semver::Version);

cel_value!(Semver, "kubernetes.Semver");

pub fn declare(env: &mut Env) -> Result<(), DeclarationError> {
    add_overload!(env, fn strict_semver: (CelString) -> Result<Semver>, name = "semver")?;
    add_overload!(env, fn lenient_semver: (CelString, CelBool) -> Result<Semver>, name = "semver")?;
    add_overload!(env, fn is_semver: (CelString) -> CelBool)?;
    add_overload!(env, fn is_lenient_semver: (CelString, CelBool) -> CelBool, name = "isSemver")?;
    add_member_overload!(env, fn major: (Semver) -> Result<CelInt>)?;
    add_member_overload!(env, fn minor: (Semver) -> Result<CelInt>)?;
    add_member_overload!(env, fn patch: (Semver) -> Result<CelInt>)?;
    add_member_overload!(env, fn compare_to: (Semver, Semver) -> CelInt)?;
    add_member_overload!(env, fn is_greater_than: (Semver, Semver) -> CelBool)?;
    add_member_overload!(env, fn is_less_than: (Semver, Semver) -> CelBool)
}

impl Semver {
    /// The length of the label after the numbers, such as `rc.1`.
    pub fn label_bytes(&self) -> usize {
        self.0.pre.len()
    }
}

impl FromStr for Semver {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let mut version: semver::Version =
            text.parse().map_err(|_| Invalid(format!("{:?} is not a version like 1.2.3", clipped(text))))?;
        version.build = semver::BuildMetadata::EMPTY;
        Ok(Self(version))
    }
}

fn compare_to(this: &Semver, other: &Semver) -> CelInt {
    (this.cmp(other) as i64).into()
}

fn is_greater_than(this: &Semver, other: &Semver) -> CelBool {
    (this > other).into()
}

fn is_less_than(this: &Semver, other: &Semver) -> CelBool {
    (this < other).into()
}

fn strict_semver(text: &CelString) -> Result<Semver, ExecutionError> {
    text.inner().parse().map_err(|why| ExecutionError::function_error("semver", why))
}

/// With `normalize`, this accepts a leading `v`, leading zeros, and a version that lacks its last parts.
fn lenient_semver(text: &CelString, normalize: &CelBool) -> Result<Semver, ExecutionError> {
    if !normalize.inner() {
        return strict_semver(text);
    }
    let bare = text.inner().strip_prefix('v').unwrap_or(text.inner());
    let (numbers, labels) = bare.split_at(bare.find(['-', '+']).unwrap_or(bare.len()));
    let plain = |part: &str| part.parse::<u64>().map_or_else(|_| part.to_owned(), |it| it.to_string());
    let mut parts: Vec<_> = numbers.split('.').map(plain).collect();
    if labels.is_empty() && parts.len() < 3 {
        parts.resize(3, "0".to_owned());
    }
    strict_semver(&(parts.join(".") + labels).into())
}

fn is_semver(text: &CelString) -> CelBool {
    strict_semver(text).is_ok().into()
}

fn is_lenient_semver(text: &CelString, normalize: &CelBool) -> CelBool {
    lenient_semver(text, normalize).is_ok().into()
}

fn major(this: &Semver) -> Result<CelInt, ExecutionError> {
    version_part("major", this.0.major)
}

fn minor(this: &Semver) -> Result<CelInt, ExecutionError> {
    version_part("minor", this.0.minor)
}

fn patch(this: &Semver) -> Result<CelInt, ExecutionError> {
    version_part("patch", this.0.patch)
}

fn version_part(name: &str, number: u64) -> Result<CelInt, ExecutionError> {
    i64::try_from(number).map(CelInt::from).map_err(|why| ExecutionError::function_error(name, why))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::base::testing::seeded(1000))]

        #[test]
        fn a_loose_version_equals_its_strict_form(numbers in [0..12u8, 0..3, 0..3], prefix in "v?", zero in "0?", label in "(-rc)?") {
            let strict = numbers.map(|it| it.to_string()).join(".") + &label;
            let loose = numbers.map(|it| format!("{zero}{it}")).join(".");
            let loose = if label.is_empty() { loose.trim_end_matches(&format!(".{zero}0")) } else { &loose };
            let read = lenient_semver(&format!("{prefix}{loose}{label}").into(), &true.into());
            prop_assert_eq!(read.unwrap().0.to_string(), strict);
        }
    }
}
