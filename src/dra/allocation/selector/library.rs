//! What Kubernetes adds to CEL: quantities, semantic versions and `cel.bind`.

use std::any::Any;
use std::cmp::Ordering;
use std::mem::take;
use std::str::FromStr;

use cel::common::ast::{ComprehensionExpr, Expr, ListExpr, LiteralValue};
use cel::common::types::{CelBool, CelDouble, CelInt, CelString, Type};
use cel::common::value::{StaticVal, Val};
use cel::parser::{Macro, MacroExprHelper};
use cel::{
    DeclarationError, Env, ExecutionError, IdedExpr, ParseError, add_member_overload, add_overload,
    extensions,
};

use crate::base::error::Invalid;
use crate::base::text::clipped;
use crate::kube::Size;

pub fn environment() -> Result<Env, DeclarationError> {
    let mut env = Env::stdlib();
    env.add_extension(extensions::strings)?;
    env.add_extension(extensions::lists)?;
    env.add_macro(Macro::receiver("bind", 3, expand_bind))?;

    add_overload!(env, fn quantity: (CelString) -> Result<Quantity>)?;
    add_overload!(env, fn is_quantity: (CelString) -> CelBool)?;
    add_member_overload!(env, fn is_integer: (Quantity) -> CelBool)?;
    add_member_overload!(env, fn as_integer: (Quantity) -> Result<CelInt>)?;
    add_member_overload!(env, fn as_approximate_float: (Quantity) -> CelDouble)?;
    add_member_overload!(env, fn compare_to: (Quantity, Quantity) -> CelInt)?;
    add_member_overload!(env, fn is_greater_than: (Quantity, Quantity) -> CelBool)?;
    add_member_overload!(env, fn is_less_than: (Quantity, Quantity) -> CelBool)?;

    add_overload!(env, fn strict_semver: (CelString) -> Result<Semver>, name = "semver")?;
    add_overload!(env, fn lenient_semver: (CelString, CelBool) -> Result<Semver>, name = "semver")?;
    add_overload!(env, fn is_semver: (CelString) -> CelBool)?;
    add_overload!(env, fn is_lenient_semver: (CelString, CelBool) -> CelBool, name = "isSemver")?;
    add_member_overload!(env, fn major: (Semver) -> Result<CelInt>)?;
    add_member_overload!(env, fn minor: (Semver) -> Result<CelInt>)?;
    add_member_overload!(env, fn patch: (Semver) -> Result<CelInt>)?;
    add_member_overload!(env, fn compare_to: (Semver, Semver) -> CelInt)?;
    add_member_overload!(env, fn is_greater_than: (Semver, Semver) -> CelBool)?;
    add_member_overload!(env, fn is_less_than: (Semver, Semver) -> CelBool)?;
    Ok(env)
}

/// Expands `cel.bind(name, value, body)` to a loop over an empty list, whose accumulator is the variable `name`.
fn expand_bind(
    helper: &mut MacroExprHelper,
    target: &mut Option<IdedExpr>,
    arguments: &mut Vec<IdedExpr>,
) -> Result<Option<IdedExpr>, ParseError> {
    let is_cel = matches!(target, Some(IdedExpr { expr: Expr::Ident(name), .. }) if name == "cel");
    if !is_cel {
        return Ok(None);
    }
    let [variable, value, body] = arguments.as_mut_slice() else { return Ok(None) };
    let Expr::Ident(name) = &variable.expr else {
        return Err(helper.new_error(variable.id, "cel.bind takes a plain name first"));
    };
    let binding = ComprehensionExpr {
        iter_range: helper.next_expr(Expr::List(ListExpr::default())),
        iter_var: "#unused".to_owned(),
        iter_var2: None,
        accu_var: name.clone(),
        accu_init: take(value),
        loop_cond: helper.next_expr(Expr::Literal(LiteralValue::Boolean(false.into()))),
        loop_step: helper.next_expr(Expr::Ident(name.clone())),
        result: take(body),
    };
    Ok(Some(helper.next_expr(Expr::Comprehension(Box::new(binding)))))
}

#[derive(Clone, Debug)]
pub struct Quantity {
    exact: Size,
    approximate: f64,
}

impl FromStr for Quantity {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let refused = || {
            Invalid(format!("{:?} is not a quantity like 40G or 40Gi, from 0 to below 8Ei", clipped(text)))
        };
        let exact: Size = text.parse().ok().filter(|_| text.trim() == text).ok_or_else(refused)?;
        let (number, suffix) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        // `Size::bytes` returns a whole number, so a fraction has to be parsed from the text.
        let unit = match suffix {
            "n" => Some(1e-9),
            "u" => Some(1e-6),
            "m" => Some(1e-3),
            _ => format!("1{suffix}").parse::<Size>().ok().map(|unit| unit.bytes() as f64),
        };
        let approximate = text.parse().ok().or_else(|| Some(number.parse::<f64>().ok()? * unit?));
        Ok(Self { exact, approximate: approximate.ok_or_else(refused)? })
    }
}

#[derive(Clone, Debug)]
pub struct Semver(semver::Version);

impl FromStr for Semver {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        text.parse()
            .map(Self)
            .map_err(|_| Invalid(format!("{:?} is not a version like 1.2.3", clipped(text))))
    }
}

trait Ranked {
    fn rank(&self, other: &Self) -> Ordering;
}

impl Ranked for Quantity {
    fn rank(&self, other: &Self) -> Ordering {
        self.exact.cmp(&other.exact)
    }
}

impl Ranked for Semver {
    fn rank(&self, other: &Self) -> Ordering {
        self.0.cmp_precedence(&other.0)
    }
}

macro_rules! cel_value {
    ($type:ident, $name:literal) => {
        impl StaticVal for $type {}

        impl Val for $type {
            fn get_type(&self) -> &Type {
                Self::cel_type()
            }

            fn cel_type() -> &'static Type {
                static TYPE: Type = Type::new_unspecified_type($name);
                &TYPE
            }

            fn equals(&self, other: &dyn Val) -> bool {
                other.downcast_ref::<Self>().is_some_and(|other| self.rank(other).is_eq())
            }

            fn clone_as_boxed<'v>(&self) -> Box<dyn Val + 'v> {
                Box::new(self.clone())
            }

            fn as_any(&self) -> Option<&dyn Any> {
                Some(self)
            }
        }
    };
}

cel_value!(Quantity, "kubernetes.Quantity");
cel_value!(Semver, "kubernetes.Semver");

fn compare_to<T: Ranked>(this: &T, other: &T) -> CelInt {
    (this.rank(other) as i64).into()
}

fn is_greater_than<T: Ranked>(this: &T, other: &T) -> CelBool {
    this.rank(other).is_gt().into()
}

fn is_less_than<T: Ranked>(this: &T, other: &T) -> CelBool {
    this.rank(other).is_lt().into()
}

fn quantity(text: &CelString) -> Result<Quantity, ExecutionError> {
    text.inner().parse().map_err(|why| ExecutionError::function_error("quantity", why))
}

fn is_quantity(text: &CelString) -> CelBool {
    quantity(text).is_ok().into()
}

fn as_integer(this: &Quantity) -> Result<CelInt, ExecutionError> {
    let whole = Some(this.exact.bytes()).filter(|whole| Size::from_bytes(*whole) == this.exact);
    whole.map(CelInt::from).ok_or_else(|| ExecutionError::function_error("asInteger", "it has a fraction"))
}

fn is_integer(this: &Quantity) -> CelBool {
    as_integer(this).is_ok().into()
}

fn as_approximate_float(this: &Quantity) -> CelDouble {
    this.approximate.into()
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
        fn a_quantitys_two_values_agree(text in r"[0-9]{1,3}(\.[0-9]{1,3})?(Ki|Gi|k|G|m|u|e[0-9]|E-[1-3])?") {
            let Quantity { exact, approximate } = text.parse().unwrap();
            prop_assert!((-1e-3..1.001).contains(&(exact.bytes() as f64 - approximate)), "{}", approximate);
        }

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
