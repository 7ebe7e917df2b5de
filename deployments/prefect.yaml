# Deploys the flows of the installed package to a process work pool:
#
#   prefect work-pool create weightprint --type process
#   prefect --no-prompt deploy --all --prefect-file deployments/prefect.yaml
#   prefect worker start --pool weightprint
name: weightprint

# Workers have the package installed, so there is nothing to build or fetch.
pull: []

definitions:
  default: &default
    name: default
    tags: [weightprint]
    work_pool:
      name: weightprint
    # Defaults for every run, such as {store: BLOCK, credentials: BLOCK, runner: "tcp://HOST:8786"}.
    parameters: &shared {}

deployments:
  - <<: *default
    entrypoint: weightprint.flows.indexing.index_model
    description: Fingerprint a checkpoint and record its lineage against the catalogue.
    triggers:
      - name: weightprint-index-on-request
        type: event
        expect: [weightprint.index.requested]
        parameters:
          model: "{{ event.resource.id }}"

  - <<: *default
    entrypoint: weightprint.flows.comparing.compare_models
    description: Tell how two models are related, and what changed from the first to the second.

  - <<: *default
    entrypoint: weightprint.flows.verifying.verify_model
    description: Hold a model against its parent and a policy. The run fails if the model does.

  - <<: *default
    entrypoint: weightprint.flows.reindexing.reindex_catalog
    description: Recheck every catalogued source and the watch list, and index what is new or changed.
    schedules:
      - cron: "0 3 * * *"
        slug: recheck
    # Only this flow takes `watch`: the folders, bucket prefixes and Hub ids to search.
    parameters: {<<: *shared}
