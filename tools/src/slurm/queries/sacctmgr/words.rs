//! The `KEY=VALUE` words of a command, and of a line in a dump.

use crate::slurm::queries::syntax::keyword;

/// What stands between a key and its value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operator {
    /// `=`
    Set,
    /// `+=`
    Add,
    /// `-=`
    Remove,
}

/// One word.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Word<'a> {
    /// The whole word.
    pub text: &'a str,
    /// The key, which is empty if the word has only a value.
    pub key: &'a str,
    /// The operator, which is `Set` if the word has only a value.
    pub operator: Operator,
    /// The value, without any quotes around it.
    pub value: &'a str,
}

impl<'a> Word<'a> {
    /// Splits a word at its first `=`.
    pub fn parse(text: &'a str) -> Self {
        let pair = text
            .split_once('=')
            .filter(|(key, _)| !key.trim().is_empty());
        let (key, value) = pair.unwrap_or(("", text));
        let (key, operator) = match (key.strip_suffix('+'), key.strip_suffix('-')) {
            (Some(key), _) if !key.trim().is_empty() => (key, Operator::Add),
            (_, Some(key)) if !key.trim().is_empty() => (key, Operator::Remove),
            _ => (key, Operator::Set),
        };
        Self {
            text,
            key: key.trim(),
            operator,
            value: unquoted(value),
        }
    }

    /// The keyword that this word abbreviates, if it has no key.
    pub fn keyword(&self, keywords: &[(&'static str, usize)]) -> Option<&'static str> {
        keyword(self.text, keywords).filter(|_| self.key.is_empty())
    }

    /// `where` or `set`, if this word is one of them.
    pub fn section(&self) -> Option<&'static str> {
        self.keyword(&[("where", 5), ("set", 3)])
    }

    /// The items of the value, which are separated by commas. Empty ones are left out.
    pub fn items(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        (self.value.split(',').map(unquoted)).filter(|item| !item.is_empty())
    }
}

fn unquoted(text: &str) -> &str {
    let text = text.trim();
    let inside = |quote| {
        let inside = text.strip_prefix(quote)?.strip_suffix(quote)?;
        (!inside.contains(quote)).then_some(inside)
    };
    inside('\'').or(inside('"')).unwrap_or(text)
}
