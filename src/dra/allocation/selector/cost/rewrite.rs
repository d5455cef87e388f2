//! Adds the calls that count steps to the tree of an expression.

use std::mem::take;

use cel::common::ast::{CallExpr, Expr, LiteralValue, operators};
use cel::{ExecutionError, IdedExpr};

use super::super::library::Pattern;
use super::super::tree::{children, string_literal};
use super::super::{Selector, device};
use super::{BYTES_PER_STEP, METER, Meter, PATTERN, size};

/// The variable in which a macro such as `map` or `all` collects its result.
const ACCUMULATOR: &str = "@result";
/// The functions that take a text and then a regular expression.
const SEARCHES: [&str; 3] = ["matches", "find", "findAll"];
/// The other functions that are charged before they run.
const COSTLY: [&str; 11] = [
    "replace",
    "join",
    "split",
    "format",
    "indexOf",
    "lastIndexOf",
    "distinct",
    "getQuery",
    "sets.contains",
    "sets.equivalent",
    "sets.intersects",
];
/// The operators that make no new value but a bool.
const FREE: [&str; 12] = [
    operators::CONDITIONAL,
    operators::LOGICAL_AND,
    operators::LOGICAL_OR,
    operators::LOGICAL_NOT,
    operators::NOT_STRICTLY_FALSE,
    operators::EQUALS,
    operators::NOT_EQUALS,
    operators::LESS,
    operators::LESS_EQUALS,
    operators::GREATER,
    operators::GREATER_EQUALS,
    operators::IN,
];

/// Adds the calls that count steps to a tree that has been checked, and puts variables in place of the regular
/// expressions that it has as literals.
pub fn instrument(mut tree: IdedExpr) -> Result<Selector, ExecutionError> {
    let mut rewriter =
        Rewriter { meter: Meter::default(), patterns: Vec::new(), rebinds_device: rebinds_device(&mut tree) };
    let fixed_steps = rewriter.rewrite(&mut tree)?;
    Ok(Selector { tree, patterns: rewriter.patterns, fixed_steps })
}

struct Rewriter {
    meter: Meter,
    patterns: Vec<Pattern>,
    rebinds_device: bool,
}

impl Rewriter {
    /// Returns the steps that evaluating the node takes once, apart from those that the added calls charge.
    fn rewrite(&mut self, node: &mut IdedExpr) -> Result<usize, ExecutionError> {
        let is_charged = match &node.expr {
            Expr::Literal(literal) => return Ok(size(literal.to_val().as_ref(), 0)),
            // `cel` extends a loop's result in place only if it recognizes the step. Each new element is charged.
            Expr::Ident(name) => name != ACCUMULATOR,
            Expr::Call(call) => !FREE.contains(&call.func_name.as_str()) && !extends_accumulator(call),
            Expr::Select(select) => !select.test,
            Expr::Comprehension(_) => true,
            _ => false,
        };
        let steps = self.rewrite_children(node)?;
        if let Expr::Call(call) = &mut node.expr {
            let is_search = SEARCHES.contains(&call.func_name.as_str());
            if is_search || COSTLY.contains(&call.func_name.as_str()) {
                *node = self.costly_call(take(call), is_search)?;
            }
        }
        if is_charged {
            *node = added_call("@value", [take(node)]);
        }
        Ok(steps)
    }

    fn rewrite_children(&mut self, node: &mut IdedExpr) -> Result<usize, ExecutionError> {
        // The way to an attribute copies nothing, so only the attribute is charged, and not the whole device.
        let is_in_device = !self.rebinds_device && is_path_in_device(node);
        let mut steps = 1 + name_bytes(node) / BYTES_PER_STEP;
        if let Expr::Comprehension(it) = &mut node.expr {
            let round = self.rewrite(&mut it.loop_cond)? + self.rewrite(&mut it.loop_step)?;
            for once in [&mut it.iter_range, &mut it.accu_init, &mut it.result] {
                steps += self.rewrite(once)?;
            }
            let round =
                round + (it.iter_var.len() + it.iter_var2.as_ref().map_or(0, String::len)) / BYTES_PER_STEP;
            let round = literal(LiteralValue::Int((round as i64).into()));
            it.iter_range = added_call("@loop", [round, take(&mut it.iter_range)]);
            return Ok(steps);
        }
        for (index, child) in children(node).into_iter().enumerate() {
            steps +=
                if is_in_device && index == 0 { self.rewrite_children(child)? } else { self.rewrite(child)? };
        }
        Ok(steps)
    }

    fn costly_call(&mut self, call: CallExpr, is_search: bool) -> Result<IdedExpr, ExecutionError> {
        let name = literal(LiteralValue::String(call.func_name.into()));
        let mut arguments: Vec<_> = call.target.map(|it| *it).into_iter().chain(call.args).collect();
        if let Some(pattern) = arguments.get_mut(1).filter(|_| is_search) {
            *pattern = match string_literal(pattern) {
                Some(text) => {
                    self.patterns.push(Pattern::compile(text, |steps| self.meter.charge(steps))?);
                    variable(format!("{PATTERN}{}", self.patterns.len() - 1))
                }
                None => added_call("@compile", [take(pattern)]),
            };
        }
        Ok(added_call("@costly", [name].into_iter().chain(arguments)))
    }
}

fn extends_accumulator(call: &CallExpr) -> bool {
    call.args.first().is_some_and(|first| matches!(&first.expr, Expr::Ident(name) if name == ACCUMULATOR))
}

/// Whether the node is `device`, followed by any fields and indexes.
fn is_path_in_device(node: &IdedExpr) -> bool {
    match &node.expr {
        Expr::Ident(name) => name == device::NAME,
        Expr::Select(select) => is_path_in_device(&select.operand),
        Expr::Call(call) => {
            call.func_name == operators::INDEX && call.args.first().is_some_and(is_path_in_device)
        }
        _ => false,
    }
}

/// Whether the expression has a variable of its own that is called `device`.
fn rebinds_device(node: &mut IdedExpr) -> bool {
    if let Expr::Comprehension(it) = &node.expr
        && [&it.accu_var, &it.iter_var].into_iter().chain(&it.iter_var2).any(|name| name == device::NAME)
    {
        return true;
    }
    children(node).into_iter().any(rebinds_device)
}

/// Returns the length of the name that evaluating the node copies.
fn name_bytes(node: &IdedExpr) -> usize {
    match &node.expr {
        Expr::Ident(name) => name.len(),
        Expr::Select(select) => select.field.len(),
        Expr::Comprehension(it) => it.accu_var.len(),
        _ => 0,
    }
}

fn added_call(name: &str, arguments: impl IntoIterator<Item = IdedExpr>) -> IdedExpr {
    let args = [variable(METER.to_owned())].into_iter().chain(arguments).collect();
    IdedExpr { id: 0, expr: Expr::Call(CallExpr { func_name: name.to_owned(), target: None, args }) }
}

fn variable(name: String) -> IdedExpr {
    IdedExpr { id: 0, expr: Expr::Ident(name) }
}

fn literal(value: LiteralValue) -> IdedExpr {
    IdedExpr { id: 0, expr: Expr::Literal(value) }
}
