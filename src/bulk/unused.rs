//! Noticing a sweep's key that can make no difference.

use std::ffi::OsStr;

use gpudibs_jobs::placeholders::Point;
use gpudibs_pool::variables;

use crate::request::Options;

/// A warning for each key that the job never mentions.
pub fn warnings<'a>(options: &'a Options, points: &'a [Point]) -> impl Iterator<Item = String> + 'a {
    points.first().into_iter().flatten().filter_map(|(key, _)| {
        let (placeholder, variable) = (format!("{{{key}}}"), variables::parameter(key));
        let mentions = |text: &OsStr| [&placeholder, &variable, &format!("{{{key}.")].iter().any(|mark| text.to_string_lossy().contains(*mark));
        let warning = format!("the key {key} is used neither as {placeholder} nor as ${variable}; unless the program reads that variable, its values make no difference");
        (!options.clone().templates(false).any(|(text, _)| mentions(text))).then_some(warning)
    })
}
