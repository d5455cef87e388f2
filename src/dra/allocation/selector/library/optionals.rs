//! What the `cel` crate lacks of CEL's optional values.

use std::mem::take;

use cel::common::ast::{CallExpr, ComprehensionExpr, Expr, ListExpr, LiteralValue, operators};
use cel::common::types::{CelList, CelOptional, LIST_TYPE};
use cel::common::value::{CowVal, Val};
use cel::parser::{Macro, MacroExprHelper};
use cel::{DeclarationError, Env, ExecutionError, IdedExpr};

use super::{Arguments, Outcome, elements};

/// No expression can spell this name.
const RECEIVER: &str = "@optional";

pub fn declare(env: &mut Env) -> Result<(), DeclarationError> {
    env.add_member_overload("first", "first", LIST_TYPE, vec![], first)?;
    env.add_member_overload("last", "last", LIST_TYPE, vec![], last)?;
    env.add_member_overload("unwrapOpt", "unwrapOpt", LIST_TYPE, vec![], unwrap)?;
    env.add_overload("optional.unwrap", "optional.unwrap", vec![LIST_TYPE], unwrap)?;
    for name in ["or", "orValue"] {
        env.add_macro(Macro::receiver(name, 1, move |helper, receiver, arguments| {
            // A literal cannot fail, so the plain method will do.
            let ([fallback], Some(receiver)) = (arguments.as_mut_slice(), receiver) else { return Ok(None) };
            let can_fail = !matches!(fallback.expr, Expr::Literal(_));
            Ok(can_fail.then(|| lazy_fallback(helper, take(receiver), take(fallback), name == "orValue")))
        }))?;
    }
    Ok(())
}

/// Expands `a.orValue(b)` to `cel.bind(it, a, it.hasValue() ? it.value() : b)`, and `a.or(b)` likewise. The methods of
/// the `cel` crate evaluate `b` even if they do not need it, and so would fail where Kubernetes does not.
fn lazy_fallback(
    helper: &mut MacroExprHelper,
    receiver: IdedExpr,
    fallback: IdedExpr,
    unwraps: bool,
) -> IdedExpr {
    let variable = helper.next_expr(Expr::Ident(RECEIVER.to_owned()));
    let method = |name: &str| {
        let target = Some(Box::new(variable.clone()));
        Expr::Call(CallExpr { func_name: name.to_owned(), target, args: Vec::new() })
    };
    let has_value = helper.next_expr(method("hasValue"));
    let present = if unwraps { helper.next_expr(method("value")) } else { variable.clone() };
    let choice = CallExpr {
        func_name: operators::CONDITIONAL.to_owned(),
        target: None,
        args: vec![has_value, present, fallback],
    };
    // A binding is a loop over an empty list, whose accumulator is the variable.
    let binding = ComprehensionExpr {
        iter_range: helper.next_expr(Expr::List(ListExpr::default())),
        iter_var: "#unused".to_owned(),
        iter_var2: None,
        accu_var: RECEIVER.to_owned(),
        accu_init: receiver,
        loop_cond: helper.next_expr(Expr::Literal(LiteralValue::Boolean(false.into()))),
        loop_step: variable,
        result: helper.next_expr(Expr::Call(choice)),
    };
    helper.next_expr(Expr::Comprehension(Box::new(binding)))
}

fn first<'b, 'v>(arguments: Arguments<'b, 'v>) -> Outcome<'b, 'v> {
    let element = elements(arguments[0].as_ref()).next();
    Ok(CowVal::owned(CelOptional::from(element.map(Val::clone_as_boxed))))
}

fn last<'b, 'v>(arguments: Arguments<'b, 'v>) -> Outcome<'b, 'v> {
    let element = elements(arguments[0].as_ref()).last();
    Ok(CowVal::owned(CelOptional::from(element.map(Val::clone_as_boxed))))
}

/// Returns the values of those optionals in a list that have one.
fn unwrap<'b, 'v>(arguments: Arguments<'b, 'v>) -> Outcome<'b, 'v> {
    let mut values = Vec::new();
    for element in elements(arguments[0].as_ref()) {
        let Some(optional) = element.downcast_ref::<CelOptional>() else {
            return Err(ExecutionError::function_error("unwrap", "an element is no optional"));
        };
        values.extend(optional.option().map(Val::clone_as_boxed));
    }
    Ok(CowVal::owned(CelList::from(values)))
}
