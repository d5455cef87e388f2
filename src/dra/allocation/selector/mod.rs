//! Evaluates the CEL expressions that select devices.
//!
//! An expression is parsed (`tree`), checked for mistakes (`check`), and made to count its steps (`cost`). The `cel`
//! crate then runs it on a `device`, with Kubernetes' functions (`library`).

mod check;
mod cost;
mod device;
mod library;
#[cfg(test)]
mod tests;
mod tree;

use std::sync::{Arc, LazyLock};

use cel::common::types::CelBool;
use cel::common::value::CowVal;
use cel::context::VariableResolver;
use cel::{Context, Env, ExecutionError, IdedExpr};
use k8s_openapi::api::resource::v1::Device;

use super::DeviceId;
use crate::base::error::Invalid;
use crate::base::text::{clipped, nearest};
use cost::{MAX_STEPS, Meter};
use library::Pattern;

static ENVIRONMENT: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut env = library::environment().expect("no function is declared twice");
    cost::declare(&mut env).expect("no function is declared twice");
    Arc::new(env)
});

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
    patterns: Vec<Pattern>,
    /// The steps of the nodes that are in no loop.
    fixed_steps: usize,
}

impl Selector {
    /// The text of an error completes a sentence that begins with "the selector".
    pub fn compile(expression: &str) -> Result<Self, Invalid> {
        let mut tree = tree::parse(expression)?;
        check::check(&mut tree)?;
        cost::instrument(tree).map_err(|error| match error {
            ExecutionError::Interrupted => Invalid(format!(
                "has regular expressions that take more than {MAX_STEPS} steps to compile; simplify them"
            )),
            other => Invalid(format!("does not compile: {}; correct it", cause(&other))),
        })
    }

    /// The text of an error gives the cause, and says what the user can do.
    pub fn matches(&self, subject: Subject) -> Result<bool, Invalid> {
        self.matches_counting(subject, &mut 0)
    }

    /// Also adds the steps that this took to `steps`, so that the caller can limit the work on all devices together.
    pub fn matches_counting(&self, subject: Subject, steps: &mut usize) -> Result<bool, Invalid> {
        let variables = Variables {
            device: device::Variable::new(subject),
            meter: Meter::starting_at(self.fixed_steps),
            patterns: &self.patterns,
        };
        let mut context = Context::with_env(ENVIRONMENT.clone());
        context.set_variable_resolver(&variables);
        let value = cel::Value::resolve_val(&self.tree, &context);
        *steps += variables.meter.steps().min(MAX_STEPS);
        let value = value.map_err(|error| Invalid(explained(&error, subject)))?;
        let flag = value.downcast_ref::<CelBool>().map(|flag| *flag.inner());
        flag.ok_or_else(|| {
            Invalid(format!("its result has the type {}; make it a bool", value.get_type().name()))
        })
    }
}

/// Refuses an expression that cannot be a selector. The text of an error completes a sentence that begins with
/// "the selector".
pub fn check_selector(expression: &str) -> Result<(), Invalid> {
    Selector::compile(expression).map(drop)
}

/// The variables of one evaluation.
struct Variables<'a> {
    device: device::Variable<'a>,
    meter: Meter,
    patterns: &'a [Pattern],
}

impl VariableResolver for Variables<'_> {
    fn resolve<'b>(&'b self, name: &str) -> Option<CowVal<'b, 'b>> {
        Some(CowVal::Borrowed(match name {
            device::NAME => &self.device,
            cost::METER => &self.meter,
            _ => self.patterns.get(name.strip_prefix(cost::PATTERN)?.parse::<usize>().ok()?)?,
        }))
    }
}

fn explained(error: &ExecutionError, subject: Subject) -> String {
    match error {
        ExecutionError::NoSuchKey(key) => {
            let key = clipped(key);
            let step = match nearest(&key, device::names(subject)) {
                Some(name) if name == key => "look for it in another domain".to_owned(),
                Some(name) => format!("write {} if you meant that", clipped(name)),
                None => "correct the name".to_owned(),
            };
            format!("there is no {key}; {step}, or test for it with has()")
        }
        ExecutionError::Interrupted => {
            format!("it takes more than {MAX_STEPS} steps; use fewer loops, and smaller strings and lists")
        }
        other => format!("{}; correct it", cause(other)),
    }
}

fn cause(error: &ExecutionError) -> String {
    match error {
        ExecutionError::FunctionError { function, message } => format!("{function}: {}", clipped(message)),
        other => clipped(&other.to_string()),
    }
}
