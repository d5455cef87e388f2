//! The amounts of counters and capacities.

use std::fmt;
use std::iter::Sum;
use std::ops::{Add, AddAssign, Mul, Sub, SubAssign};

use crate::kube::Size;

const BILLION: u128 = 1_000_000_000;

/// An amount in billionths. It is never negative: taking more than there is leaves zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Quantity(u128);

impl Quantity {
    pub const ZERO: Self = Self(0);

    pub fn parse(text: &str) -> Option<Self> {
        text.parse::<Size>().ok().map(|size| Self(size.billionths()))
    }

    /// Returns `None` if the `step` is zero.
    pub fn next_multiple_of(self, step: Self) -> Option<Self> {
        self.0.checked_next_multiple_of(step.0).map(Self)
    }
}

impl Add for Quantity {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl Sub for Quantity {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl Mul<usize> for Quantity {
    type Output = Self;

    fn mul(self, times: usize) -> Self {
        Self(self.0.saturating_mul(times as u128))
    }
}

impl AddAssign for Quantity {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl SubAssign for Quantity {
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}

impl Sum for Quantity {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::ZERO, Add::add)
    }
}

impl fmt::Display for Quantity {
    /// Exactly, as a Kubernetes quantity.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match i64::try_from(self.0 / BILLION) {
            Ok(whole) if self.0.is_multiple_of(BILLION) => Size::from_bytes(whole).fmt(f),
            _ if self.0.is_multiple_of(1_000_000) => write!(f, "{}m", self.0 / 1_000_000),
            _ => write!(f, "{}n", self.0),
        }
    }
}
