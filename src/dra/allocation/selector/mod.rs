//! Evaluates the CEL expressions that select devices.

mod device;
mod library;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, LazyLock};

use cel::common::types::CelBool;
use cel::{Context, Env, ExecutionError, IdedExpr};
use k8s_openapi::api::resource::v1::Device;

use super::DeviceId;
use crate::base::error::Invalid;
use crate::base::text::{clipped, nearest};

/// The API server's limit on the length of an expression.
const MAX_BYTES: usize = 10 * 1024;
/// Parsing and evaluation recurse, and have to fit the stack of an ordinary thread.
const MAX_DEPTH: u16 = 32;

static ENVIRONMENT: LazyLock<Arc<Env>> =
    LazyLock::new(|| Arc::new(library::environment().expect("no function is declared twice")));

/// What the variable `device` stands for in an expression.
#[derive(Clone, Copy)]
pub enum Subject<'a> {
    Device(&'a DeviceId, &'a Device),
    /// Any device of this driver. An expression fails unless the name of the driver alone decides its result.
    AnyOf(&'a str),
}

/// A compiled expression.
pub struct Selector {
    tree: IdedExpr,
}

impl Selector {
    /// The text of an error completes a sentence that begins with "the selector".
    pub fn compile(expression: &str) -> Result<Self, Invalid> {
        Ok(Self { tree: parse(expression)? })
    }

    /// The text of an error gives the cause, and says what the user can do.
    pub fn matches(&self, subject: Subject) -> Result<bool, Invalid> {
        let mut context = Context::with_env(ENVIRONMENT.clone());
        context.add_variable_as_val("device", device::variable(subject));
        verdict(&self.tree, &context, subject)
    }
}

/// Refuses an expression that cannot be a selector. The text of an error completes a sentence that begins with
/// "the selector".
pub fn check_selector(expression: &str) -> Result<(), Invalid> {
    Selector::compile(expression).map(drop)
}

/// Caches compiled expressions, since many requests share the selectors of a class.
#[derive(Default)]
pub struct Selectors<'a> {
    compiled: HashMap<&'a str, Selector>,
}

impl<'a> Selectors<'a> {
    pub fn compile(&mut self, expression: &'a str) -> Result<&Selector, Invalid> {
        Ok(match self.compiled.entry(expression) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Selector::compile(expression)?),
        })
    }

    pub fn evaluate(&mut self, expression: &'a str, subject: Subject) -> Result<bool, Invalid> {
        self.compile(expression)?.matches(subject)
    }
}

fn parse(expression: &str) -> Result<IdedExpr, Invalid> {
    if expression.len() > MAX_BYTES {
        return Err(Invalid(format!("is longer than {MAX_BYTES} bytes; shorten it")));
    }
    ENVIRONMENT.parser().max_recursion_depth(MAX_DEPTH).parse(expression).map_err(|failure| {
        if failure.errors.iter().any(|error| error.msg.contains("Recursion limit")) {
            return Invalid(format!("is more than {MAX_DEPTH} levels deep; split it into several"));
        }
        let first = failure.errors.first();
        let detail = first.map(|it| format!(" at {}:{}: {}", it.pos.0, it.pos.1, clipped(&it.msg)));
        Invalid(format!("does not compile{}; correct it", detail.unwrap_or_default()))
    })
}

fn verdict(tree: &IdedExpr, context: &Context, subject: Subject) -> Result<bool, Invalid> {
    let value =
        cel::Value::resolve_val(tree, context).map_err(|error| Invalid(explained(&error, subject)))?;
    let flag = value.downcast_ref::<CelBool>().map(|flag| *flag.inner());
    flag.ok_or_else(|| {
        Invalid(format!("its result has the type {}; make it a bool", value.get_type().name()))
    })
}

fn explained(error: &ExecutionError, subject: Subject) -> String {
    match error {
        ExecutionError::NoSuchKey(key) => {
            let step = match nearest(key, device::names(subject)) {
                Some(name) if name == key.as_str() => "look for it in another domain".to_owned(),
                Some(name) => format!("write {} if you meant that", clipped(name)),
                None => "correct the name".to_owned(),
            };
            format!("there is no {}; {step}, or test for it with has()", clipped(key))
        }
        ExecutionError::UndeclaredReference(name) => {
            format!("{} is no supported function or variable; do without it", clipped(name))
        }
        other => format!("{}; correct it", clipped(&other.to_string())),
    }
}
