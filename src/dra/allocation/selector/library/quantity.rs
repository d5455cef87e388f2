//! Quantities such as `40Gi`, which are the values of a device's capacities.

use std::str::FromStr;

use cel::common::types::{CelBool, CelDouble, CelInt, CelString};
use cel::{DeclarationError, Env, ExecutionError, add_member_overload, add_overload};

use crate::base::error::Invalid;
use crate::base::text::clipped;
use crate::kube::Size;

const BILLION: i128 = 1_000_000_000;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Quantity {
    billionths: i128,
}

cel_value!(Quantity, "kubernetes.Quantity");

pub fn declare(env: &mut Env) -> Result<(), DeclarationError> {
    add_overload!(env, fn quantity: (CelString) -> Result<Quantity>)?;
    add_overload!(env, fn is_quantity: (CelString) -> CelBool)?;
    // Kubernetes documents `sign` as a method, but declares it as a function.
    add_overload!(env, fn sign: (Quantity) -> CelInt)?;
    add_member_overload!(env, fn is_integer: (Quantity) -> CelBool)?;
    add_member_overload!(env, fn as_integer: (Quantity) -> Result<CelInt>)?;
    add_member_overload!(env, fn as_approximate_float: (Quantity) -> CelDouble)?;
    add_member_overload!(env, fn add: (Quantity, Quantity) -> Quantity)?;
    add_member_overload!(env, fn sub: (Quantity, Quantity) -> Quantity)?;
    add_member_overload!(env, fn add_integer: (Quantity, CelInt) -> Quantity, name = "add")?;
    add_member_overload!(env, fn sub_integer: (Quantity, CelInt) -> Quantity, name = "sub")?;
    add_member_overload!(env, fn compare_to: (Quantity, Quantity) -> CelInt)?;
    add_member_overload!(env, fn is_greater_than: (Quantity, Quantity) -> CelBool)?;
    add_member_overload!(env, fn is_less_than: (Quantity, Quantity) -> CelBool)
}

impl FromStr for Quantity {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (sign, unsigned) = match text.strip_prefix('-') {
            Some(rest) if !rest.starts_with('+') => (-1, rest),
            _ => (1, text),
        };
        let size = unsigned.parse::<Size>().ok().filter(|_| unsigned.trim() == unsigned);
        let size =
            size.ok_or_else(|| Invalid(format!("{:?} is not a quantity like 40G or 40Gi", clipped(text))))?;
        let mut billionths = size.billionths() as i128;
        // `Size` caps every large number, but Kubernetes caps only those with a binary suffix.
        if size == Size::from_bytes(i64::MAX) && !unsigned.ends_with('i') {
            billionths = large_billionths(unsigned).unwrap_or(i128::MAX);
        }
        Ok(Self { billionths: sign * billionths })
    }
}

/// Reads a number that has a decimal suffix or an exponent, without its fraction.
fn large_billionths(text: &str) -> Option<i128> {
    let number = text.trim_end_matches(char::is_alphabetic);
    let unit = format!("1{}", &text[number.len()..]).parse::<Size>().ok()?.billionths() as i128;
    match number.parse::<i128>() {
        Ok(whole) => whole.checked_mul(unit),
        Err(_) => Some((number.parse::<f64>().ok()? * unit as f64) as i128),
    }
}

impl From<&CelInt> for Quantity {
    fn from(whole: &CelInt) -> Self {
        Self { billionths: i128::from(*whole.inner()) * BILLION }
    }
}

fn quantity(text: &CelString) -> Result<Quantity, ExecutionError> {
    text.inner().parse().map_err(|why| ExecutionError::function_error("quantity", why))
}

fn is_quantity(text: &CelString) -> CelBool {
    quantity(text).is_ok().into()
}

fn sign(this: &Quantity) -> CelInt {
    (this.billionths.signum() as i64).into()
}

fn as_integer(this: &Quantity) -> Result<CelInt, ExecutionError> {
    let failure = |why| ExecutionError::function_error("asInteger", why);
    if this.billionths % BILLION != 0 {
        return Err(failure("it has a fraction"));
    }
    i64::try_from(this.billionths / BILLION).map(CelInt::from).map_err(|_| failure("it is too large"))
}

fn is_integer(this: &Quantity) -> CelBool {
    as_integer(this).is_ok().into()
}

fn as_approximate_float(this: &Quantity) -> CelDouble {
    let whole = (this.billionths / BILLION) as f64;
    let fraction = (this.billionths % BILLION) as f64 / BILLION as f64;
    (whole + fraction).into()
}

fn add(this: &Quantity, other: &Quantity) -> Quantity {
    Quantity { billionths: this.billionths.saturating_add(other.billionths) }
}

fn sub(this: &Quantity, other: &Quantity) -> Quantity {
    Quantity { billionths: this.billionths.saturating_sub(other.billionths) }
}

fn add_integer(this: &Quantity, other: &CelInt) -> Quantity {
    add(this, &other.into())
}

fn sub_integer(this: &Quantity, other: &CelInt) -> Quantity {
    sub(this, &other.into())
}

fn compare_to(this: &Quantity, other: &Quantity) -> CelInt {
    (this.cmp(other) as i64).into()
}

fn is_greater_than(this: &Quantity, other: &Quantity) -> CelBool {
    (this > other).into()
}

fn is_less_than(this: &Quantity, other: &Quantity) -> CelBool {
    (this < other).into()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::base::testing::seeded(1000))]

        #[test]
        fn a_quantity_is_near_the_float_that_has_its_text(text in r"[-+]?[0-9]{1,3}(\.[0-9]{1,3})?(e1?[0-9]|e2[0-5]|E-[1-3])?") {
            let read = *as_approximate_float(&text.parse().unwrap()).inner();
            let float: f64 = text.parse().unwrap();
            prop_assert!((read - float).abs() <= float.abs() * 1e-12, "{}", read);
        }
    }
}
