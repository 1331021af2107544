AWSTemplateFormatVersion: "2010-09-09"
Description: paged-serving on ECS. Frontends on Fargate behind a load balancer find GPU workers through Cloud Map.

Parameters:
  FrontendTag: {Type: String, Description: The commit SHA of the frontend image.}
  WorkerTag: {Type: String, Description: The commit SHA of the worker image. Changing it leaves the frontends running.}
  ModelBucket: {Type: String}
  ModelPrefix: {Type: String, AllowedPattern: "[^/](.*[^/])?", Description: "The model's folder, with no slash at either end."}
  ModelName: {Type: String, Description: "The name that clients ask for. It stays when ModelPrefix changes."}
  Vpc: {Type: "AWS::EC2::VPC::Id"}
  TaskSubnets: {Type: "List<AWS::EC2::Subnet::Id>", Description: Private subnets with a NAT gateway or VPC endpoints.}
  LoadBalancerSubnets: {Type: "List<AWS::EC2::Subnet::Id>", Description: In two zones or more. Public if there is a certificate.}
  ClientCidr: {Type: String, Description: The addresses that may call the API.}
  CertificateArn: {Type: String, Default: "", Description: "With one, public HTTPS. Without, HTTP inside the VPC."}
  Frontends: {Type: Number, Default: 2, MinValue: 1}
  Workers: {Type: Number, Default: 1, MinValue: 1}
  MaxInstances: {Type: Number, Default: 2, MinValue: 2, Description: "Above Workers, so that a rollout has a spare GPU."}
  InstanceType: {Type: String, Default: g6.xlarge}
  KvOffloadingSize: {Type: Number, Default: 6, MinValue: 0, Description: GiB of host memory in which each worker keeps KV.}
  WorkerMemory: {Type: Number, Default: 14336, MinValue: 1024, Description: "MiB for each worker: 8192, plus its KvOffloadingSize."}
  GpuAmi:
    Type: AWS::SSM::Parameter::Value<AWS::EC2::Image::Id>
    Default: /aws/service/ecs/optimized-ami/amazon-linux-2023/gpu/recommended/image_id

Conditions:
  Public: !Not [!Equals [!Ref CertificateArn, ""]]

Resources:
  # Secrets and logs

  LinkSecret:
    Type: AWS::SecretsManager::Secret
    Properties:
      GenerateSecretString: {PasswordLength: 48, ExcludePunctuation: true}

  ApiKey:
    Type: AWS::SecretsManager::Secret
    Properties:
      GenerateSecretString: {PasswordLength: 48, ExcludePunctuation: true}

  Logs:
    Type: AWS::Logs::LogGroup
    Properties: {RetentionInDays: 30}

  # Roles

  ExecutionRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Action: "sts:AssumeRole", Principal: {Service: ecs-tasks.amazonaws.com}}
      Policies:
        - PolicyName: start-tasks
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - {Effect: Allow, Action: "ecr:GetAuthorizationToken", Resource: "*"}
              - Effect: Allow
                Action: ["ecr:BatchCheckLayerAvailability", "ecr:BatchGetImage", "ecr:GetDownloadUrlForLayer"]
                Resource:
                  - !Sub arn:${AWS::Partition}:ecr:${AWS::Region}:${AWS::AccountId}:repository/paged-frontend
                  - !Sub arn:${AWS::Partition}:ecr:${AWS::Region}:${AWS::AccountId}:repository/paged-worker
              - {Effect: Allow, Action: ["logs:CreateLogStream", "logs:PutLogEvents"], Resource: !GetAtt Logs.Arn}
              - {Effect: Allow, Action: "secretsmanager:GetSecretValue", Resource: [!Ref LinkSecret, !Ref ApiKey]}

  FrontendRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Action: "sts:AssumeRole", Principal: {Service: ecs-tasks.amazonaws.com}}
      ManagedPolicyArns: [!Ref ReadModel]
      Policies:
        - PolicyName: no-weights
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Deny
                Action: s3:GetObject
                Resource: !Sub arn:${AWS::Partition}:s3:::${ModelBucket}/*.safetensors

  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Action: "sts:AssumeRole", Principal: {Service: ecs-tasks.amazonaws.com}}
      ManagedPolicyArns: [!Ref ReadModel]

  ReadModel:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: s3:ListBucket
            Resource: !Sub arn:${AWS::Partition}:s3:::${ModelBucket}
            Condition:
              StringLike: {"s3:prefix": !Sub "${ModelPrefix}/*"}
          - Effect: Allow
            Action: s3:GetObject
            Resource: !Sub arn:${AWS::Partition}:s3:::${ModelBucket}/${ModelPrefix}/*

  InstanceRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Action: "sts:AssumeRole", Principal: {Service: ec2.amazonaws.com}}
      ManagedPolicyArns:
        - !Sub arn:${AWS::Partition}:iam::aws:policy/service-role/AmazonEC2ContainerServiceforEC2Role

  InstanceProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      Roles: [!Ref InstanceRole]

  # Network: clients -> load balancer -> frontends -> workers, and nothing else

  LoadBalancerGroup:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: Load balancer
      VpcId: !Ref Vpc
      SecurityGroupIngress:
        - {IpProtocol: tcp, FromPort: !If [Public, 443, 80], ToPort: !If [Public, 443, 80], CidrIp: !Ref ClientCidr}

  FrontendGroup:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: Frontends
      VpcId: !Ref Vpc
      SecurityGroupIngress:
        - {IpProtocol: tcp, FromPort: 8000, ToPort: 8000, SourceSecurityGroupId: !Ref LoadBalancerGroup}

  WorkerGroup:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: Workers and their instances
      VpcId: !Ref Vpc
      SecurityGroupIngress:
        - {IpProtocol: tcp, FromPort: 5555, ToPort: 5555, SourceSecurityGroupId: !Ref FrontendGroup}

  LoadBalancer:
    Type: AWS::ElasticLoadBalancingV2::LoadBalancer
    Properties:
      Scheme: !If [Public, internet-facing, internal]
      Subnets: !Ref LoadBalancerSubnets
      SecurityGroups: [!Ref LoadBalancerGroup]
      LoadBalancerAttributes:
        # A reply that is not streamed is silent until it ends. The frontend's keep-alive is longer than this.
        - {Key: idle_timeout.timeout_seconds, Value: "600"}

  Listener:
    Type: AWS::ElasticLoadBalancingV2::Listener
    Properties:
      LoadBalancerArn: !Ref LoadBalancer
      Protocol: !If [Public, HTTPS, HTTP]
      Port: !If [Public, 443, 80]
      Certificates: !If [Public, [{CertificateArn: !Ref CertificateArn}], !Ref AWS::NoValue]
      SslPolicy: !If [Public, ELBSecurityPolicy-TLS13-1-2-2021-06, !Ref AWS::NoValue]
      DefaultActions:
        - {Type: forward, TargetGroupArn: !Ref TargetGroup}

  TargetGroup:
    Type: AWS::ElasticLoadBalancingV2::TargetGroup
    Properties:
      VpcId: !Ref Vpc
      TargetType: ip
      Protocol: HTTP
      Port: 8000
      # ECS replaces a task that fails this check, so it must pass while the workers are down.
      HealthCheckPath: /live
      HealthCheckIntervalSeconds: 10
      HealthyThresholdCount: 2
      TargetGroupAttributes:
        - {Key: deregistration_delay.timeout_seconds, Value: "600"}  # lets open streams end
        - {Key: load_balancing.algorithm.type, Value: least_outstanding_requests}

  Namespace:
    Type: AWS::ServiceDiscovery::PrivateDnsNamespace
    Properties:
      Name: !Sub ${AWS::StackName}.internal
      Vpc: !Ref Vpc
      Properties:
        DnsProperties:
          SOA: {TTL: 5}  # how long "no workers" stays cached

  FrontendName:  # for Prometheus
    Type: AWS::ServiceDiscovery::Service
    Properties:
      Name: frontend
      NamespaceId: !Ref Namespace
      DnsConfig: {RoutingPolicy: MULTIVALUE, DnsRecords: [{Type: A, TTL: 5}]}
      HealthCheckCustomConfig: {FailureThreshold: 1}

  WorkerName:
    Type: AWS::ServiceDiscovery::Service
    Properties:
      Name: worker
      NamespaceId: !Ref Namespace
      DnsConfig: {RoutingPolicy: MULTIVALUE, DnsRecords: [{Type: A, TTL: 5}]}
      HealthCheckCustomConfig: {FailureThreshold: 1}

  # GPU capacity

  Cluster:
    Type: AWS::ECS::Cluster

  LaunchTemplate:
    Type: AWS::EC2::LaunchTemplate
    Properties:
      LaunchTemplateData:
        ImageId: !Ref GpuAmi
        InstanceType: !Ref InstanceType
        IamInstanceProfile: {Arn: !GetAtt InstanceProfile.Arn}
        SecurityGroupIds: [!Ref WorkerGroup]
        MetadataOptions: {HttpTokens: required}
        BlockDeviceMappings:
          - DeviceName: /dev/xvda
            Ebs: {VolumeSize: 200, VolumeType: gp3, Throughput: 500, Encrypted: true}
        UserData:
          Fn::Base64: !Sub |
            #!/bin/bash
            cat >> /etc/ecs/ecs.config <<EOF
            ECS_CLUSTER=${Cluster}
            ECS_ENABLE_GPU_SUPPORT=true
            ECS_AWSVPC_BLOCK_IMDS=true
            EOF

  Instances:
    Type: AWS::AutoScaling::AutoScalingGroup
    Properties:
      MinSize: "0"
      MaxSize: !Ref MaxInstances
      VPCZoneIdentifier: !Ref TaskSubnets
      NewInstancesProtectedFromScaleIn: true
      LaunchTemplate: {LaunchTemplateId: !Ref LaunchTemplate, Version: !GetAtt LaunchTemplate.LatestVersionNumber}

  GpuCapacity:
    Type: AWS::ECS::CapacityProvider
    Properties:
      AutoScalingGroupProvider:
        AutoScalingGroupArn: !Ref Instances
        ManagedScaling: {Status: ENABLED, TargetCapacity: 100}
        ManagedTerminationProtection: ENABLED
        ManagedDraining: ENABLED

  ClusterCapacity:
    Type: AWS::ECS::ClusterCapacityProviderAssociations
    Properties:
      Cluster: !Ref Cluster
      CapacityProviders: [!Ref GpuCapacity]
      DefaultCapacityProviderStrategy: []

  # Services

  FrontendTask:
    Type: AWS::ECS::TaskDefinition
    Properties:
      RequiresCompatibilities: [FARGATE]
      NetworkMode: awsvpc
      Cpu: "1024"
      Memory: "2048"
      ExecutionRoleArn: !GetAtt ExecutionRole.Arn
      TaskRoleArn: !GetAtt FrontendRole.Arn
      ContainerDefinitions:
        - Name: frontend
          Image: !Sub ${AWS::AccountId}.dkr.ecr.${AWS::Region}.${AWS::URLSuffix}/paged-frontend:${FrontendTag}
          Command: [frontend]
          PortMappings: [{ContainerPort: 8000}]
          Environment:
            - {Name: PAGED_MODEL, Value: !Sub "s3://${ModelBucket}/${ModelPrefix}"}
            - {Name: PAGED_SERVED_MODEL_NAME, Value: !Ref ModelName}
            - {Name: PAGED_WORKERS, Value: !Sub "tcp://worker.${AWS::StackName}.internal:5555"}
            - {Name: PAGED_RESUME_TIMEOUT, Value: "540"}  # a new task, its model load, and the lag of DNS
            - {Name: PAGED_SHUTDOWN_TIMEOUT, Value: "110"}
            - {Name: PAGED_LOG_FORMAT, Value: json}
          Secrets:
            - {Name: PAGED_LINK_SECRET, ValueFrom: !Ref LinkSecret}
            - {Name: PAGED_API_KEY, ValueFrom: !Ref ApiKey}
          StopTimeout: 120
          LinuxParameters: {InitProcessEnabled: true}
          LogConfiguration:
            LogDriver: awslogs
            Options: {awslogs-group: !Ref Logs, awslogs-region: !Ref AWS::Region, awslogs-stream-prefix: paged}

  WorkerTask:
    Type: AWS::ECS::TaskDefinition
    Properties:
      RequiresCompatibilities: [EC2]
      NetworkMode: awsvpc
      ExecutionRoleArn: !GetAtt ExecutionRole.Arn
      TaskRoleArn: !GetAtt WorkerRole.Arn
      Volumes:
        - Name: paged-cache  # weights and compiled kernels outlive the task
          DockerVolumeConfiguration: {Scope: shared, Autoprovision: true, Driver: local}
      ContainerDefinitions:
        - Name: worker
          Image: !Sub ${AWS::AccountId}.dkr.ecr.${AWS::Region}.${AWS::URLSuffix}/paged-worker:${WorkerTag}
          Command: [worker]
          Cpu: 2048
          MemoryReservation: !Ref WorkerMemory
          ResourceRequirements: [{Type: GPU, Value: "1"}]
          PortMappings: [{ContainerPort: 5555}]
          MountPoints: [{SourceVolume: paged-cache, ContainerPath: /cache}]
          Environment:
            - {Name: PAGED_MODEL, Value: !Sub "s3://${ModelBucket}/${ModelPrefix}"}
            - {Name: PAGED_KV_OFFLOADING_SIZE, Value: !Ref KvOffloadingSize}
            - {Name: PAGED_SHUTDOWN_TIMEOUT, Value: "110"}
            - {Name: PAGED_LOG_FORMAT, Value: json}
          Secrets:
            - {Name: PAGED_LINK_SECRET, ValueFrom: !Ref LinkSecret}
          HealthCheck:  # 15 minutes, since the container replaces a dead or frozen worker itself, and may load again
            Command: [CMD, paged, probe, "tcp://127.0.0.1:5555"]
            Interval: 90
            Timeout: 10
            Retries: 10
            StartPeriod: 300
          RestartPolicy: {Enabled: true, RestartAttemptPeriod: 60}
          StopTimeout: 120
          LinuxParameters: {InitProcessEnabled: true}
          LogConfiguration:
            LogDriver: awslogs
            Options: {awslogs-group: !Ref Logs, awslogs-region: !Ref AWS::Region, awslogs-stream-prefix: paged}

  FrontendService:
    Type: AWS::ECS::Service
    DependsOn: Listener
    Properties:
      Cluster: !Ref Cluster
      TaskDefinition: !Ref FrontendTask
      DesiredCount: !Ref Frontends
      LaunchType: FARGATE
      NetworkConfiguration:
        AwsvpcConfiguration: {Subnets: !Ref TaskSubnets, SecurityGroups: [!Ref FrontendGroup]}
      LoadBalancers:
        - {ContainerName: frontend, ContainerPort: 8000, TargetGroupArn: !Ref TargetGroup}
      ServiceRegistries: [{RegistryArn: !GetAtt FrontendName.Arn}]
      HealthCheckGracePeriodSeconds: 120
      DeploymentConfiguration:
        DeploymentCircuitBreaker: {Enable: true, Rollback: true}

  WorkerService:
    Type: AWS::ECS::Service
    DependsOn: ClusterCapacity
    Properties:
      Cluster: !Ref Cluster
      TaskDefinition: !Ref WorkerTask
      DesiredCount: !Ref Workers
      CapacityProviderStrategy: [{CapacityProvider: !Ref GpuCapacity, Weight: 1}]
      NetworkConfiguration:
        AwsvpcConfiguration: {Subnets: !Ref TaskSubnets, SecurityGroups: [!Ref WorkerGroup]}
      ServiceRegistries: [{RegistryArn: !GetAtt WorkerName.Arn}]
      HealthCheckGracePeriodSeconds: 900  # for loads that outlast the longest StartPeriod
      DeploymentConfiguration:
        MinimumHealthyPercent: 50  # rounds up, so a lone worker is replaced only once its successor is healthy
        MaximumPercent: 200
        DeploymentCircuitBreaker: {Enable: true, Rollback: true}

Outputs:
  Address:
    Description: With a certificate, point its domain name here.
    Value: !GetAtt LoadBalancer.DNSName
  ApiKeySecret:
    Value: !Ref ApiKey
  FrontendSecurityGroup:
    Description: Admit Prometheus to port 8000 here.
    Value: !Ref FrontendGroup
