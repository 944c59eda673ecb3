//! A client's CURVE certificates: section 8 of the protocol.

use std::path::Path;

use crate::error::{Error, ErrorKind, Result};

#[derive(Clone)]
pub struct Keys {
    server: Vec<u8>,
    public: Vec<u8>,
    secret: Vec<u8>,
}

impl Keys {
    pub fn load(folder: &Path) -> Result<Self> {
        if zmq::has("curve") != Some(true) {
            return Err(Error::new(ErrorKind::System, "keys need a libzmq that was built with CURVE"));
        }
        let client = folder.join("client.key_secret");
        Ok(Self {
            server: read_key(&folder.join("server.key"), "public-key")?,
            public: read_key(&client, "public-key")?,
            secret: read_key(&client, "secret-key")?,
        })
    }

    pub fn apply(&self, socket: &zmq::Socket) -> zmq::Result<()> {
        socket.set_curve_serverkey(&self.server)?;
        socket.set_curve_publickey(&self.public)?;
        socket.set_curve_secretkey(&self.secret)
    }
}

fn read_key(path: &Path, name: &str) -> Result<Vec<u8>> {
    let text = std::fs::read_to_string(path)
        .map_err(|error| Error::invalid(format!("cannot read {}: {error}", path.display())))?;
    text.lines()
        .filter_map(|line| line.split_once('='))
        .find(|(key, _)| key.trim() == name)
        .map(|(_, key)| key.trim().trim_matches(['"', '\'']))
        .filter(|key| key.len() == 40 && key.is_ascii())
        .and_then(|key| zmq::z85_decode(key).ok())
        .ok_or_else(|| Error::invalid(format!("{} has no {name} of 40 Z85 characters", path.display())))
}
