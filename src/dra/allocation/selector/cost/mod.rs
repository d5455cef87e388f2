//! Limits the time and the memory that a selector takes, by counting its steps. The count does not depend on the
//! machine or its load.
//!
//! The `cel` crate counts only the rounds of loops, so [`instrument`] adds calls to the tree that count the rest:
//! - A loop is charged, before it starts, for all its rounds times the nodes of its body.
//! - A value that is read or computed is charged by its size. That pays for any work on it that is linear.
//! - A function that can do more than linear work is charged before it runs.
//!
//! The added functions and variables have names that begin with `@`, which no expression can spell.

mod rewrite;

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use cel::common::types::{CelBytes, CelInt, CelOptional, CelString, DYN_TYPE, Kind, Type};
use cel::common::value::{CowVal, StaticVal, Val};
use cel::{DeclarationError, Env, ExecutionError};

use super::ENVIRONMENT;
use super::library::{Arguments, Outcome, Pattern, Semver, Url, elements, find_function};

pub use rewrite::instrument;

pub const MAX_STEPS: usize = 100_000;
pub const METER: &str = "@meter";
/// A pattern's variable is this, followed by its index.
pub const PATTERN: &str = "@pattern";

const BYTES_PER_STEP: usize = 8;
/// Copying, comparing and dropping a value recurse once for each level of lists and maps in it.
const MAX_VALUE_DEPTH: usize = 64;

/// The steps of one compilation or one evaluation. It is a CEL value, so that the added calls can take it.
#[derive(Debug, Default)]
pub struct Meter(AtomicUsize);

impl Meter {
    pub fn starting_at(steps: usize) -> Self {
        Self(steps.into())
    }

    pub fn steps(&self) -> usize {
        self.0.load(Relaxed)
    }

    /// Fails with an error that `||`, `&&` and the loops do not pass over.
    fn charge(&self, steps: usize) -> Result<(), ExecutionError> {
        let total = self.steps().saturating_add(steps);
        self.0.store(total, Relaxed);
        if total > MAX_STEPS { Err(ExecutionError::Interrupted) } else { Ok(()) }
    }
}

impl StaticVal for Meter {}

impl Val for Meter {
    fn get_type(&self) -> &Type {
        Self::cel_type()
    }

    fn cel_type() -> &'static Type {
        static TYPE: Type = Type::new_unspecified_type(METER);
        &TYPE
    }

    fn clone_as_boxed<'v>(&self) -> Box<dyn Val + 'v> {
        Box::new(Self::starting_at(self.steps()))
    }

    fn as_any(&self) -> Option<&dyn std::any::Any> {
        Some(self)
    }
}

/// Declares the added functions. Each takes the meter first.
pub fn declare(env: &mut Env) -> Result<(), DeclarationError> {
    let arguments = |count| (0..count).map(|_| DYN_TYPE).collect::<Vec<_>>();
    env.add_overload("@value", "@value", arguments(2), charge_value)?;
    env.add_overload("@loop", "@loop", arguments(3), charge_loop)?;
    env.add_overload("@compile", "@compile", arguments(2), compile_pattern)?;
    for count in 3..=6 {
        env.add_overload("@costly", &format!("@costly{count}"), arguments(count), call_costly)?;
    }
    Ok(())
}

fn charge(arguments: &Arguments, steps: usize) -> Result<(), ExecutionError> {
    let meter = arguments[0].downcast_ref::<Meter>();
    meter.ok_or_else(|| ExecutionError::undeclared_reference(METER))?.charge(steps)
}

/// `@value(meter, value)` returns the value.
fn charge_value<'b, 'v>(mut arguments: Arguments<'b, 'v>) -> Outcome<'b, 'v> {
    charge(&arguments, size(arguments[1].as_ref(), 0))?;
    Ok(arguments.remove(1))
}

/// `@loop(meter, steps of one round, list or map)` returns the list or map.
fn charge_loop<'b, 'v>(mut arguments: Arguments<'b, 'v>) -> Outcome<'b, 'v> {
    let round = arguments[1].downcast_ref::<CelInt>().map_or(0, |steps| *steps.inner() as usize);
    charge(&arguments, round.saturating_mul(elements(arguments[2].as_ref()).count()))?;
    Ok(arguments.remove(2))
}

/// `@compile(meter, text)` returns a pattern.
fn compile_pattern<'b, 'v>(arguments: Arguments<'b, 'v>) -> Outcome<'b, 'v> {
    let Some(text) = arguments[1].downcast_ref::<CelString>() else {
        return Err(ExecutionError::function_error("a regular expression", "has to be a string"));
    };
    Pattern::compile(text.inner(), |steps| charge(&arguments, steps)).map(CowVal::owned)
}

/// `@costly(meter, name, receiver and arguments...)` returns what the named function does.
fn call_costly<'b, 'v>(mut arguments: Arguments<'b, 'v>) -> Outcome<'b, 'v> {
    let passed = arguments.split_off(2);
    let name = arguments[1].downcast_ref::<CelString>().map_or("", CelString::inner);
    let Some(function) = find_function(&ENVIRONMENT, name, &passed) else {
        let types = passed.iter().map(|argument| argument.get_type().name().to_owned());
        return Err(ExecutionError::no_such_overload(name, types.collect()));
    };
    charge(&arguments, price(name, &passed))?;
    function(passed)
}

/// Returns the most steps that a function can take on these arguments, beyond reading them.
fn price(name: &str, arguments: &Arguments) -> usize {
    let size_of = |index: usize| arguments.get(index).map_or(0, |it| size(it.as_ref(), 0));
    let bytes_of = |index: usize| arguments.get(index).map_or(0, |it| bytes(it.as_ref()));
    let count_of = |index: usize| elements(arguments[index].as_ref()).count();
    let search = || {
        let states = arguments[1].downcast_ref::<Pattern>().map_or(0, Pattern::states);
        states.saturating_mul(bytes_of(0) + 8) / 32
    };
    match name {
        "matches" | "find" => search(),
        // The search for each match may read the text to its end.
        "findAll" => search().saturating_mul(size_of(0)),
        "replace" => (bytes_of(0) / bytes_of(1).max(1) + 1).saturating_mul(bytes_of(2)) / BYTES_PER_STEP,
        "join" => count_of(0).saturating_mul(size_of(1)),
        "split" | "getQuery" => bytes_of(0) / bytes_of(1).max(1),
        // A number can have hundreds of digits.
        "format" => size_of(1).saturating_mul(32),
        "indexOf" | "lastIndexOf" => size_of(0).saturating_mul(size_of(1)),
        // These compare each element with each other one, and a comparison takes much less time than a step.
        "distinct" => count_of(0).saturating_mul(size_of(0)) / 8,
        _ => size_of(0).saturating_mul(size_of(1)) / 8,
    }
}

/// Returns the steps that copying a value takes. `depth` is the number of values that contain it.
fn size(value: &dyn Val, depth: usize) -> usize {
    if depth > MAX_VALUE_DEPTH {
        return MAX_STEPS;
    }
    let mut steps = 1 + bytes(value) / BYTES_PER_STEP;
    if let Some(inner) = value.downcast_ref::<CelOptional>().and_then(CelOptional::option) {
        steps += size(inner, depth + 1);
    }
    let map = value.as_indexer().filter(|_| value.get_type().kind() == Kind::Map);
    for element in elements(value) {
        steps += size(element, depth + 1);
        steps += map.and_then(|map| map.get(element).ok()).map_or(0, |it| size(it.as_ref(), depth + 1));
    }
    steps
}

/// Returns the length of the text that a value holds itself.
fn bytes(value: &dyn Val) -> usize {
    let string = || value.downcast_ref::<CelString>().map(|it| it.inner().len());
    let binary = || value.downcast_ref::<CelBytes>().map(|it| it.inner().len());
    let version = || value.downcast_ref::<Semver>().map(Semver::label_bytes);
    let url = || value.downcast_ref::<Url>().map(Url::bytes);
    string().or_else(binary).or_else(version).or_else(url).unwrap_or(0)
}
