//! What the user is told about their `{KEY}`s.

use std::ffi::OsStr;

use gpudibs_jobs::placeholders::NotInert;
pub use gpudibs_jobs::placeholders::{Medium, fill, is_inert};
use gpudibs_pool::variables;

use super::Point;
use crate::failure::Failure;
use crate::launch::Options;

impl From<NotInert> for Failure {
    fn from(error: NotInert) -> Failure {
        let key = &error.key;
        Failure::usage(error.to_string())
            .hint(format!("write \"${}\" in place of {{{key}}}", variables::parameter(key)))
    }
}

/// A warning for each key that the job never mentions.
pub fn unused<'a>(options: &'a Options, points: &'a [Point]) -> impl Iterator<Item = String> + 'a {
    points.first().into_iter().flatten().filter_map(|(key, _)| {
        let (placeholder, variable) = (format!("{{{key}}}"), variables::parameter(key));
        let mentions = |text: &OsStr| [&placeholder, &variable, &format!("{{{key}.")].iter().any(|mark| text.to_string_lossy().contains(*mark));
        let warning = format!("the key {key} is used neither as {placeholder} nor as ${variable}; unless the program reads that variable, its values make no difference");
        (!options.clone().templates(false).any(|(text, _)| mentions(text))).then_some(warning)
    })
}
