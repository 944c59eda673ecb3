"""`python -m zmqvec`."""

from zmqvec.cli.app import main

main()
