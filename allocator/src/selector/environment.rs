//! The interpreter's environment: the `cel` crate's libraries, `cel.bind`, and the bodies in the table of functions.

use std::sync::{Arc, LazyLock};

use cel::common::types::DYN_TYPE;
use cel::{DeclarationError, Env, extensions};

use super::functions::FUNCTIONS;
use super::{binding, rewrite};

/// The macros and functions, shared by every selector.
pub(super) fn shared() -> Arc<Env> {
    static ENVIRONMENT: LazyLock<Arc<Env>> =
        LazyLock::new(|| Arc::new(build().expect("the function table has no duplicates")));
    Arc::clone(&ENVIRONMENT)
}

fn build() -> Result<Env, DeclarationError> {
    let mut env = Env::stdlib();
    env.add_extension(extensions::strings)?;
    env.add_extension(extensions::lists)?;
    env.add_macro(rewrite::bind_macro())?;
    env.add_overload(binding::RAISE, binding::RAISE, vec![DYN_TYPE], binding::raise)?;
    for function in FUNCTIONS {
        let Some((name, body)) = function.body_name().zip(function.body) else { continue };
        for arity in function.arities {
            let operand_count = if function.is_method() { arity + 1 } else { *arity };
            let operands = (0..operand_count).map(|_| DYN_TYPE).collect();
            env.add_overload(&name, &format!("{name}/{arity}"), operands, body)?;
        }
    }
    Ok(env)
}
