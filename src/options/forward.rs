//! `--forward`, of `run` and `shell`.

use gpudibs_client::Client;
use gpudibs_client::failure::Result;
use gpudibs_client::forward::{Forwarder, PortChoice, PortPair};

#[derive(clap::Args)]
pub struct ForwardArgs {
    /// Bring this port of the job to this machine's loopback, and print its address [default: {gpudibs.port}]
    #[arg(long, value_name = "[LOCAL:]PORT", num_args = 0..=1, value_delimiter = ',')]
    forward: Option<Vec<PortPair>>,
}

impl ForwardArgs {
    pub fn forwarder(&self, client: &Client) -> Result<Option<Forwarder>> {
        let choice =
            |pairs: Vec<PortPair>| if pairs.is_empty() { PortChoice::Own } else { PortChoice::Given(pairs) };
        self.forward.clone().map(|pairs| Forwarder::new(client, choice(pairs), 0)).transpose()
    }
}
