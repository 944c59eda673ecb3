# Your own simulator, on top of the zmqvec image.
ARG ZMQVEC_IMAGE=zmqvec
FROM ${ZMQVEC_IMAGE}
USER root
COPY --chown=10001 . .
RUN pip install --no-cache-dir -r requirements.txt
USER 10001:10001
CMD ["serve", "beacon=beacon.py:Beacon"]
